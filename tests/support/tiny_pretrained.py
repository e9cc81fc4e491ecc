"""Small pretrained models with random weights, in the forms that the real ones are published in."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager

import numpy as np
import onnx
import torch
import yaml
from onnx import TensorProto, helper, numpy_helper

from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import place

CHARACTERS = [*"abc1'~", "　", "漢", "字", "Ω"]
_ATTRIBUTES_AT_7 = {"Clip": ("min", "max"), "Slice": ("starts", "ends", "axes")}


class _Builder:
    """`op.Add(x, 1.0)` appends a node. Arrays and numbers become `Constant` nodes."""

    def __init__(self, opset):
        self.nodes, self.rng, self.opset = [], np.random.default_rng(0), opset

    def __getattr__(self, operator):
        def append(*inputs, **attributes):
            if self.opset == 7 and operator in _ATTRIBUTES_AT_7:
                attributes |= dict(zip(_ATTRIBUTES_AT_7[operator], inputs[1:], strict=False))
                inputs = inputs[:1]
            names = [v if isinstance(v, str) else self.constant(v) for v in inputs]
            output = f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, [output], **attributes))
            return output

        return append

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.Constant(value=numpy_helper.from_array(array))

    def random(self, *shape, size=1.0):
        return self.rng.normal(0, size, shape)

    def linear(self, x, inputs, outputs):
        product = self.MatMul(x, self.random(inputs, outputs, size=inputs**-0.5))
        return self.Add(product, self.random(outputs, size=0.1))

    def batch_norm(self, x, channels):
        gain, variance = self.rng.uniform(0.5, 2, (2, channels))
        shift, mean = self.random(2, channels, size=0.2)
        return self.BatchNormalization(x, gain, shift, mean, variance, epsilon=1e-3)


def write_ppocr(
    folder, name="inference.onnx", extra=None, dictionary="yml", opset=12, characters=CHARACTERS
):
    """Writes a recogniser with each chain of operators that Paddle's converters produce.

    `extra(op, x)` may add operators. It keeps the shape of x, (batch, 16, 12, width / 4).
    At `opset` 7, it has no folded constants, as when PaddleX runs paddle2onnx.
    """
    op = _Builder(opset)
    x = op.Conv("x", op.random(8, 3, 4, 4, size=0.2), strides=[4, 4], kernel_shape=[4, 4])
    x = op.batch_norm(x, 8)
    x = op.Div(op.Mul(x, op.Clip(op.Add(x, 3.0), 0.0, 6.0)), 6.0)
    x = op.MaxPool(x, kernel_shape=[2, 2], auto_pad="SAME_UPPER")
    x = op.Conv(op.Mul([0.5], x), op.random(16, 8, 2, 2, size=0.2), auto_pad="SAME_UPPER")
    x = op.Add(x, op.Reshape(op.random(16, size=0.1), [1, 16, 1, 1]))
    if opset > 7:  # Erf came later, and so did the models with GELU.
        x = op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, 2**0.5)), 1.0)), 0.5)
    x = op.Mul(x, op.HardSigmoid(op.GlobalAveragePool(x), alpha=0.2, beta=0.5))
    x = extra(op, x) if extra else x
    x = op.AveragePool(x, kernel_shape=[12, 2], strides=[12, 2])
    rest = [-1]
    if opset == 7:
        scalar = op.Squeeze(op.Slice(op.Identity([5, -1]), [1], [2], [0]), axes=[0])
        rest = op.Unsqueeze(op.Cast(scalar, to=TensorProto.INT64), axes=[0])
    shape = op.Concat(op.Slice(op.Shape(x), [0], [2], [0]), rest, axis=0)
    x = op.Transpose(op.batch_norm(op.Reshape(x, shape), 16), perm=[0, 2, 1])
    centred = op.Sub(x, op.ReduceMean(x, axes=[-1]))
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Pow(centred, 2.0), axes=[-1]), 1e-5))
    normed = op.Add(op.Mul(op.Div(centred, deviation), 1 + op.random(16) / 9), op.random(16) / 9)
    heads = op.Reshape(op.linear(normed, 16, 48), [0, -1, 3, 2, 8])
    heads = op.Transpose(heads, perm=[2, 0, 3, 1, 4])
    q, k, v = (op.Squeeze(op.Slice(heads, [n], [n + 1], [0]), axes=[0]) for n in range(3))
    scores = op.MatMul(op.Mul(q, [8**-0.5]), op.Transpose(k, perm=[0, 1, 3, 2]))
    mixed = op.Transpose(op.MatMul(op.Softmax(scores, axis=3), v), perm=[0, 2, 1, 3])
    x = op.Add(x, op.linear(op.Reshape(mixed, [0, -1, 16]), 16, 16))
    x = op.Identity(op.Mul(x, op.Sigmoid(x)))
    result = op.Softmax(op.linear(x, 16, len(characters) + 2), axis=2)

    pixels = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "h", "w"])
    output = helper.make_tensor_value_info(result, TensorProto.FLOAT, ["n", "t", "c"])
    graph = helper.make_graph(op.nodes, "tiny", [pixels], [output])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    folder.mkdir(parents=True, exist_ok=True)
    if dictionary == "metadata":
        model.metadata_props.add(key="character", value="\n".join(characters))
    elif dictionary == "yml":
        text = yaml.dump({"PostProcess": {"character_dict": characters}}, allow_unicode=True)
        (folder / "inference.yml").write_text(text, encoding="utf-8")
    onnx.save(model, folder / name)
    return folder / name


def write_trocr(folder, **changes):
    import transformers
    from tokenizers import pre_tokenizers

    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    vocab = {token: index for index, token in enumerate([*tokens, "<mask>"])}
    tokenizer = transformers.RobertaTokenizer(vocab=vocab, merges=[("a", "b")])
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = transformers.ViTConfig(num_hidden_layers=1, image_size=32, patch_size=8, **sizes)
    decoder = transformers.TrOCRConfig(
        vocab_size=len(vocab), d_model=16, decoder_layers=1, decoder_attention_heads=2,
        decoder_ffn_dim=32, max_position_embeddings=14, init_std=0.5, dropout=0.0, **changes,
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    torch.manual_seed(0)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
    resizing = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    transformers.TrOCRProcessor(resizing, tokenizer).save_pretrained(folder)
    return folder


def write_small_trocr(folder):
    """Like the small ones, it has a DeiT, a SentencePiece model, and no tokenizer.json."""
    import sentencepiece
    import transformers

    folder.mkdir(exist_ok=True)
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["abc cab 12", "Total 21 abab", "ba c1 Total"] * 5),
            model_writer=file, vocab_size=20, hard_vocab_limit=False, minloglevel=2,
        )  # fmt: skip
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = transformers.DeiTConfig(num_hidden_layers=1, image_size=32, patch_size=8, **sizes)
    decoder = transformers.TrOCRConfig(
        vocab_size=24, d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32,
        max_position_embeddings=14, init_std=0.5, cross_attention_hidden_size=24,
        scale_embedding=True, tie_word_embeddings=False, activation_function="relu",
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    torch.manual_seed(0)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
    resizing = {"feature_extractor_type": "DeiTFeatureExtractor", "size": 32, "resample": 3}
    resizing |= {"do_center_crop": False, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(resizing))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    return folder


def write_texteller(folder, labels, patch_size=112, width=16, init_std=0.5):
    """It has TexTeller's files and settings, with a tokenizer that is trained on `labels`.

    So it has no processor, and only its decoder's config names a start token, which is not used.
    """
    import transformers

    special = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>"])}
    tokenizer = transformers.RobertaTokenizer(vocab=special | {"<mask>": 4}, merges=[])
    tokenizer = tokenizer.train_new_from_iterator(labels, 600, show_progress=False)
    tokenizer.save_pretrained(folder)
    encoder = transformers.ViTConfig(
        image_size=448, num_channels=1, qkv_bias=False, patch_size=patch_size, hidden_size=width,
        num_hidden_layers=1, num_attention_heads=2, intermediate_size=2 * width,
        initializer_range=init_std,
    )  # fmt: skip
    decoder = transformers.TrOCRConfig(
        vocab_size=len(tokenizer), max_position_embeddings=1024, cross_attention_hidden_size=width,
        d_model=2 * width, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=2 * width,
        init_std=init_std, use_cache=False,
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    torch.manual_seed(0)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
    change_json(folder / "config.json", _name_or_path="OleehyO/TexTeller")
    generation = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "use_cache": False}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def placed(images, model):
    """Returns RGB images as the batch that a model of one size takes."""
    pairs = [place(np.asarray(image), model.image.sizes[0], model.image) for image in images]
    return Images(*(torch.tensor(np.array(part)) for part in zip(*pairs, strict=True)))


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@contextmanager
def stand_in_hub(repositories, failures=()):
    """Serves `{"ORG/NAME": folder}` as the hub does. Yields its address and the paths asked for.

    The first requests get the `failures`, each a status and its headers.
    """
    failures = iter(failures)
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            if failure := next(failures, None):
                self.send_response(failure[0])
                for header in ({"Content-Length": "0"} | failure[1]).items():
                    self.send_header(*header)
                self.end_headers()
                return b""
            name, _, rest = self.path[1:].partition("/resolve/")
            revision, _, file = rest.partition("/")
            found = name in repositories and (repositories[name] / file).is_file()
            content = (repositories[name] / file).read_bytes() if found else json.dumps([]).encode()
            self.send_response(200 if found or "/tree/" in self.path else 404)
            self.send_header("X-Repo-Commit", revision if len(revision) == 40 else "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            if not found:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
