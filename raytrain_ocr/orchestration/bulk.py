"""`predict --out` and `label --cluster`: jobs that fill a folder with Parquet, and can be resumed.

Workers send their parts back, and only this process writes them, under the folder's lock. So a
worker that outlives an interrupted command cannot add a row. Only a cluster imports Ray.
"""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from raytrain_ocr.data.sources import Labels
from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import Location, guard_writes
from raytrain_ocr.inference.bulk.part_folder import Footer, PartFolder
from raytrain_ocr.inference.bulk.part_predictor import Layout, PortableModel, predict_part
from raytrain_ocr.inference.bulk.parts import Backlog, FinishedPart, Survey
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.fetching import Lines, openable
from raytrain_ocr.inference.prediction import Messages
from raytrain_ocr.runs.lease import RunInUse, lease_on
from raytrain_ocr.runs.lock import locked
from raytrain_ocr.runtime.progress import Bar

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Counts over all parts of a folder, also those of earlier commands."""

    images: int = 0
    resumed: int = 0  # The images that earlier commands had finished.
    warnings: int = 0
    errors: Messages = field(default_factory=lambda: Messages(where=""))

    def add(self, footer: Footer, errors: Sequence[str] = ()) -> None:
        self.images += len(footer.keys) + len(errors)
        self.warnings += footer.warnings
        for error in errors:
            self.errors.add(error)


@dataclass(frozen=True)
class BulkJob:
    model: PortableModel
    engine: Engine  # The same model, on this machine's CPU.
    layout: Layout
    folder: PartFolder
    cluster: str | None  # Its address. Without one, this process does the work.

    @contextmanager
    def run(self, paths: Sequence[str]) -> Iterator[Tally]:
        """Gives every image a result. The folder is locked and unfinished until the block ends."""
        folder = self.folder
        folder.check_is_ours()
        for place in map(Location.of, paths):
            if folder.place.is_within(place):
                raise InputError(f"{folder.place} is in {place}. Give a folder outside the images.")
        labels: Labels = "optional" if self.layout.command == "label" else "ignored"
        samples = Lines.of(paths, self.engine.config.data, labels)
        survey = Survey.of(samples)
        probes = openable(survey.probes)
        if survey.probes and not probes:
            raise InputError(
                f"Cannot open {survey.probes[0]}, nor any other image that was tried. Check the "
                "paths and their permissions."
            )
        if survey.repeats:
            log.info(f"Images that are given again, and get no second row: {survey.repeats:,}.")
        with _only_writer(folder):
            settings = {"command": self.layout.command} | self.model.settings(self.engine)
            folder.claim(self.engine.name, settings)
            backlog = Backlog(samples, survey.keys)
            tally = _resume(folder, backlog)
            if backlog.left:
                with (
                    Bar("Reading", len(survey.keys)) as bar,
                    closing(self._predict(backlog, probes)) as finished,
                ):
                    for part in finished:
                        _check_unopened(part, probes)
                        tally.add(folder.add(part), part.errors)
                        bar.update(tally.images)
            if tally.images != len(survey.keys):
                raise RunError("The images changed while they were read. Repeat the command.")
            yield tally
            folder.finish()

    def _predict(self, backlog: Backlog, probes: list[Location]) -> Generator[FinishedPart]:
        if self.cluster:
            from raytrain_ocr.orchestration.cluster.prediction import predict_on_cluster

            yield from predict_on_cluster(self.cluster, self.model, self.layout, backlog, probes)
            return
        device = self.model.device
        engine = self.engine if device == "cpu" else self.model.engine(device)
        for part in backlog.parts(workers=1):
            finished = predict_part(engine, self.layout, part)
            backlog.adapt(finished, workers=1)
            yield finished


@contextmanager
def _only_writer(folder: PartFolder) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder.state))
        except RunInUse:
            raise InputError(
                f"Another command is writing {folder.place}. Wait for it, or give another folder."
            ) from None
        if lease := lease_on(folder.state):
            held.enter_context(guard_writes(folder.place, lease.check))
        yield


def _resume(folder: PartFolder, backlog: Backlog) -> Tally:
    """Removes the finished images from the backlog, and counts them. It begins the folder."""
    total, footers = backlog.left, folder.footers()
    if strangers := sum(backlog.count_strangers(footer.keys) for footer in footers.values()):
        raise InputError(
            f"{folder.place} holds results for {strangers:,} images that this command does not "
            "have under the same path. Images can be added, but not removed, moved or renamed. "
            "Give them as before, or give a new folder."
        )
    folder.begin()
    tally, changed = Tally(), 0
    for file, footer in footers.items():
        if count := backlog.count_changed(footer.keys, footer.stamps):
            changed += count
            file.delete()
        else:
            backlog.remove(footer.keys)
            tally.add(footer)
    if tally.images != total - backlog.left:
        raise InputError(f"{folder.place} has parts that repeat each other. Give a new folder.")
    if changed:
        log.info(f"The files of {changed:,} images have changed, so their parts are read again.")
    if tally.images:
        log.info(f"{tally.images:,} of {total:,} images are done already.")
    tally.resumed = tally.images
    return tally


def _check_unopened(part: FinishedPart, probes: Iterable[Location]) -> None:
    """The error "is missing" must be true of the file and not of a machine."""
    if not part.unopened:
        return
    if seen := openable(part.unopened):
        raise InputError(
            f"Node {part.node} could not open {seen[0]}, although this process can. Every node "
            "needs the images at the same path, or credentials for S3. Then repeat the command."
        )
    if lost := set(probes).difference(openable(probes)):
        raise RunError(
            f"{min(map(str, lost))} can no longer be opened. Check its disk or the credentials "
            "for S3, and repeat the command."
        )
