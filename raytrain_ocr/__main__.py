from raytrain_ocr.cli import main

main()
