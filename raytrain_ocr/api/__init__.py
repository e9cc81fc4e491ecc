"""The commands that join several packages. `raytrain_ocr` exports them beside all the others."""
