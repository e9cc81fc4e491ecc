"""Small ALTO, hOCR and CVAT documents."""

from support import encoded
from support.pages import BOXES, PAGE, TEXTS, alto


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


OTHER_PAGE = PAGE.rotate(180)
TWO_FRAMES = encoded(OTHER_PAGE, "TIFF", save_all=True, append_images=[PAGE])


def cvat_box(text, box, more="", name="text"):
    place = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*box)
    return f'<box {place} {more}><attribute name="{name}">{text}</attribute></box>'


CVAT_BOXES = "".join(map(cvat_box, TEXTS, BOXES))


def cvat(shapes=CVAT_BOXES, name="p.png", meta=""):
    return (
        f"<annotations><version>1.1</version><meta>{meta}</meta>"
        f'<image name="{name}" width="600" height="400">{shapes}</image></annotations>'
    )
