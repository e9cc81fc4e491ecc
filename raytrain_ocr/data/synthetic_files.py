from raytrain_ocr.config import Config
from raytrain_ocr.data.synth.writing import synth_data
from raytrain_ocr.files.location import Location


def write_lines(folder: Location, count: int, config: Config) -> str:
    return synth_data(folder.uri, config, count)
