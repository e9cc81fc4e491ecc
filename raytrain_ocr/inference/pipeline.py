"""Takes images through decoding, batching and the network, on all cores and in order.

The images are cut into chunks. A thread decodes a chunk and sorts it into batches while the network
is busy with an earlier one. For a GPU, processes do that. Only a few chunks are in memory at once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import length_hint

import numpy as np
from PIL import Image

from raytrain_ocr.data.parallel import in_a_process, in_threads
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.decoding.decoded import Decoded, Outputs
from raytrain_ocr.errors import InputError
from raytrain_ocr.inference.characters import Geometry, locate
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.inputs import ImageLike, bytes_held, load
from raytrain_ocr.inference.long_lines import LongLineReader
from raytrain_ocr.inference.prediction import ImageResult
from raytrain_ocr.inference.preparing import Chunk, Prepared
from raytrain_ocr.runtime.process import usable_cores

CHUNK_BYTES = 32 * 2**20  # The most pixels and file contents that a chunk holds as it is formed.
FIRST_CHUNK = 64
DECODING_THREADS = 2  # More would mostly wait for the GIL.
# A thread decodes so many images in the time that the processes take to start.
IMAGES_BEFORE_PROCESSES = 2048
MOST_PROCESSES = 12  # They decode more lines than one process can turn into results.

# It is called with the indices of a batch's images, the network's outputs, and their texts.
BatchCallback = Callable[[list[int], Outputs, list[Decoded]], None]


@dataclass(frozen=True)
class Pipeline:
    engine: Engine
    with_characters: bool = False
    on_batch: BatchCallback | None = None
    early: bool = False  # Whether the first results should come early, at some cost in speed.

    def __post_init__(self) -> None:
        if self.with_characters and not self.engine.has_tokens:
            raise InputError(
                f"{self.engine.name} gives no characters. Export its checkpoint again."
            )

    def __call__(self, images: Iterable[ImageLike]) -> Iterator[ImageResult]:
        """Yields the result of each image. If `images` raises, those before it come first."""
        cores, errors, preparer = usable_cores(), list[Exception](), self.engine.preparer
        chunks = self._chunks(images, cores, errors)
        done: Iterator[list[ImageResult]]
        if length_hint(images) == 1:
            done = (self._read(chunk, alone=True) for chunk in chunks)
        elif self.engine.is_concurrent:
            done = in_threads(self._read, chunks, cores)
        elif self.engine.on_gpu:
            feeders = min(max(cores - 1, 1), MOST_PROCESSES)
            prepared = in_threads(partial(self._prepare_apart, feeders), chunks, feeders, ahead=1)
            done = map(self._recognise, prepared)
            if self.engine.decodes_on_host:  # One thread keeps the GPU busy while the other does.
                done = in_threads(self._recognise, prepared, 2, ahead=1)
        else:
            prepared = in_threads(preparer, chunks, min(max(cores - 1, 1), DECODING_THREADS))
            done = map(self._recognise, prepared)
        yield from chain.from_iterable(done)
        if errors:
            raise errors.pop()

    def _chunk_size(self, before: int, total: int, cores: int) -> int:
        """Returns the length of the chunk that follows so many images. `total` is 0 if unknown."""
        most = self.engine.chunk_size
        if not self.engine.is_concurrent:
            return min(max(8 * before, FIRST_CHUNK), most) if self.early else most
        # The last chunks are short, so that the threads end together. In a stream, whose end is
        # unknown, each chunk is a small part of what came before.
        images = total - before if total > before and not self.early else before
        return min(max(images // (2 * cores), 1), most)

    def _chunks(
        self, images: Iterable[ImageLike], cores: int, errors: list[Exception]
    ) -> Iterator[Chunk]:
        total, is_list = length_hint(images), isinstance(images, Sequence | np.ndarray)
        channels = self.engine.config.model.image.channels
        chunk, held, size = Chunk(), 0, self._chunk_size(0, total, cores)
        for index, image in enumerate(_until_error(images, errors)):
            # A generator may close, delete or overwrite an image when it is asked for the next.
            # And two threads cannot load one Pillow image.
            can_wait = isinstance(image, Sample | bytes) or (
                is_list and not isinstance(image, Image.Image)
            )
            chunk[index] = image if can_wait else load(image, index, channels)
            held += bytes_held(chunk[index])
            if len(chunk) == size or held > CHUNK_BYTES:
                yield chunk
                chunk, held, size = Chunk(), 0, self._chunk_size(index + 1, total, cores)
        if chunk:
            yield chunk

    def _read(self, chunk: Chunk, alone: bool = False) -> list[ImageResult]:
        return self._recognise(self.engine.preparer(chunk), alone)

    def _prepare_apart(self, processes: int, chunk: Chunk) -> Prepared:
        if min(chunk) < IMAGES_BEFORE_PROCESSES:
            return self.engine.preparer(chunk)
        return in_a_process(self.engine.preparer, chunk, processes)

    def _recognise(self, chunk: Prepared, alone: bool = False) -> list[ImageResult]:
        results, engine, decoder = chunk.results, self.engine, self.engine.decoder
        image, infer = engine.config.model.image, partial(engine.infer, alone=alone)
        read_again = LongLineReader(image, engine.vocab, engine.batch_size, infer, decoder)
        for indices, pixels, extents, geometries in chunk.batches:
            outputs = infer(pixels, extents)
            long = {n: chunk.long[index] for n, index in enumerate(indices) if index in chunk.long}
            lines = read_again(decoder(outputs, self.with_characters), long)
            if self.on_batch:
                self.on_batch(indices, outputs, lines)
            described = zip(indices, lines, engine.calibration(lines), geometries, strict=True)
            for index, line, confidence, geometry in described:
                results[index] = self._complete(results[index], line, confidence, geometry)
        return list(results.values())

    def _complete(
        self, result: ImageResult, line: Decoded, confidence: float, geometry: Geometry
    ) -> ImageResult:
        result = ImageResult(
            line.text, confidence, None, result.warning, result.image, line.probability
        )
        if not self.with_characters:
            return result
        characters, words = locate(line, confidence, self.engine.vocab, geometry)
        (box,) = geometry.boxes(np.array([[0.0, 1.0]]))
        return result._replace(box=box, characters=characters, words=words)


def _until_error(images: Iterable[ImageLike], errors: list[Exception]) -> Iterator[ImageLike]:
    try:
        yield from images
    except Exception as error:
        errors.append(error)
