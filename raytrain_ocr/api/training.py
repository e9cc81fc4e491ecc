"""What the commands `train` and `tune` need to know beside their results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from raytrain_ocr.config import Config, load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact


@contextmanager
def config_for_hardware(
    on_cpu: Mapping[str, Any], on_gpu: Mapping[str, Any], overrides: Sequence[str]
) -> Iterator[Config]:
    """Yields the config that suits the nodes. A cluster that was asked stays connected."""
    config = load_config(on_cpu, overrides)
    from raytrain_ocr.orchestration.cluster.connection import Connection, node_resources
    from raytrain_ocr.orchestration.cluster.ray_internals import local_resources
    from raytrain_ocr.orchestration.cluster.resources import uses_gpu

    with Connection() as cluster:
        if not cluster.is_private:
            cluster.wait()
        nodes = [local_resources()] if cluster.is_private else node_resources()
        yield load_config(on_gpu, overrides) if uses_gpu(config.cluster, nodes) else config


def tracking_server(config: Config, summary: str | None) -> str | None:
    """Returns where the records of a run have gone, or those of the search with this summary page.

    It has no password, and is None for the storage's own database.
    """
    from raytrain_ocr.orchestration.tracking.destination import with_destination

    folder = Location.of(summary).parent if summary else Location.of(config.storage) / config.name
    uri = with_destination(config, folder).tracking.uri
    return uri and redact(uri)
