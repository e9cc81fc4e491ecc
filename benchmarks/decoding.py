"""Formula decoding beside pix2tex's: the same sizes, images and number of tokens."""

import torch
from peers import DEVICE, calls_per_second, pix2tex_vit

from raytrain_ocr import load_config
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.text.vocab import BLANK, Vocabulary

SIZE = (48, 288)


@torch.no_grad()
def compare(batch: int, tokens: int) -> str:
    config = load_config({"model": {"name": "vit", "max_tokens": tokens}}).model
    ours = config.build(Vocabulary(tuple(chr(0x4E00 + n) for n in range(7999))))
    ours.get_parameter("decoder.classifier.bias")[BLANK] = -1e4  # Neither side ends early.
    ours, theirs = ours.to(DEVICE).eval(), pix2tex_vit().eval()
    theirs.args.update(max_seq_len=tokens, eos_token=None)
    pixels = torch.randint(0, 256, (batch, *SIZE, 1), dtype=torch.uint8)
    images = Images(pixels, torch.tensor([SIZE] * batch)).to(DEVICE)
    floats = ours.normalize(images).permute(0, 3, 1, 2)
    decoder = ours.build_decoder()

    assert {len(prediction.text) for prediction in decoder(ours.infer(images))} == {tokens}
    own = batch * calls_per_second(lambda: decoder(ours.infer(images)), seconds=4, warm_up=1)
    peer = batch * calls_per_second(lambda: theirs.generate(floats), seconds=4, warm_up=1)
    return f"| {batch} | {tokens} | {peer:.2f} | {own:.2f} | {own / peer:.1f} |"


if __name__ == "__main__":
    print("| Batch | Tokens | pix2tex, formulas/s | Ours | Ratio |\n|---|---|---|---|---|")
    for batch, tokens in [(1, 56), (1, 150), (16, 56)]:
        print(compare(batch, tokens), flush=True)
