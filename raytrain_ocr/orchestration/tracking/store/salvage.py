"""Saves what users have added to a damaged MLflow database since its last backup."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path


def copy_rows(source: Path, target: Path) -> None:
    """Adds each row of `source` that can be read to `target`, which has MLflow's tables."""
    # SQLite reads nothing of a file whose header is damaged, or has more pages than the file.
    whole = target.read_bytes()
    header = whole[:28] + bytes(4) + whole[32:100]
    (readable := target.with_name("readable.db")).write_bytes(header + source.read_bytes()[100:])
    with closing(sqlite3.connect(readable)) as old, closing(sqlite3.connect(target)) as new, new:
        old.execute("PRAGMA writable_schema = ON")  # It then accepts a part of the list of tables.
        tables = new.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        for (table,) in set(tables) - {("alembic_version",)}:
            for order in ("ASC", "DESC"):  # Reading stops at the damage, so it begins at both ends.
                with suppress(sqlite3.DatabaseError):
                    rows = old.execute(f'SELECT * FROM "{table}" ORDER BY rowid {order}')
                    names = [f'"{column[0]}"' for column in rows.description]
                    values = f"({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
                    new.executemany(f'REPLACE INTO "{table}" {values}', rows)
                    break
        # A run whose experiment is lost would join the next experiment that gets its number.
        while orphans := new.execute("PRAGMA foreign_key_check").fetchall():
            for table, row, *_ in orphans:
                new.execute(f'DELETE FROM "{table}" WHERE rowid = ?', [row])
