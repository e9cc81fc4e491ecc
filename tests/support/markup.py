"""Small ALTO and hOCR documents."""

from support.pages import BOXES, TEXTS, alto


def hocr_line(text, box, more="", kind="ocr_line"):
    return f"<span class='{kind}' title='bbox {' '.join(map(str, box))}; {more}'>{text}</span>\n"


HOCR_LINES = "".join(map(hocr_line, TEXTS, BOXES))


def hocr(*pages, lines=HOCR_LINES):
    body = "".join(f"<div class='ocr_page' title='{page}'>{lines}</div>" for page in pages or [""])
    return (
        '<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0//EN" '
        f'"xhtml1.dtd"><html><head><title/></head><body>{body}</body></html>'
    )


def alto_of(image, number, software=""):
    source = f"<sourceImageInformation><fileName>{image}</fileName></sourceImageInformation>"
    described = alto().replace("</Desc", f"{source}<softwareName>{software}</softwareName></Desc")
    return described.replace("<Page ", f'<Page PHYSICAL_IMG_NR="{number}" ')
