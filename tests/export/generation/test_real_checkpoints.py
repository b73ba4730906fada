import pytest

from offramp.data.rows import Row
from offramp.export.encoder.checkpoint import load_config
from offramp.export.families import Mapper
from offramp.export.generation.backbone import describe, map_model, write_graphs
from offramp.export.generation.checkpoint import load_checkpoint
from offramp.export.generation.parity import check_parity
from offramp.export.options import ModelOptions
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.packed.runner import PackedDecoding
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.inputs.parsing import Text
from tests import tiny_generators

pytestmark = pytest.mark.hub

TEXTS = [
    Text("The house is small, and nobody has lived in it for years."),
    Text("  Naïve CAFÉ, 東京 🙂\n"),
    Text("Why is the sky blue?"),
]
MOST = 24


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        ("google-t5/t5-small", "translate English to German: "),
        ("google/flan-t5-small", "Answer in French: "),
        ("distilbert/distilgpt2", ""),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ""),
    ],
)
def test_the_reference_writes_what_transformers_writes(source, prefix, tmp_path):
    options = ModelOptions(prefix=prefix, max_new_tokens=4)
    checkpoint = load_checkpoint(source, load_config(source), options)
    checkpoint.tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompter = Prompter(tmp_path / "tokenizer.json", checkpoint.tokenization, checkpoint.prompt)
    spec = map_model(checkpoint.model, Mapper(WeightStore(tmp_path, "weights"), joined=True))
    info = describe(source, checkpoint, spec, pairs=False)
    reference, layers = (
        Decoder(info, policy, PackedDecoding(info, policy, lambda n: CpuEngine(tmp_path / n, 1)))
        for policy in write_graphs(spec, checkpoint.rules, None, tmp_path)
    )
    assert check_parity(checkpoint, prompter, reference, layers, [Row(x, "") for x in TEXTS]) < 1e-4

    writer = DecoderPipeline(prompter, reference)
    items = [writer.encode(text, "", MOST) for text in TEXTS]
    results = writer.answer(items, 3)
    prompts, outputs = [prompter.encode(x).ids for x in TEXTS], [r.token_ids for r in results]
    assert tiny_generators.count_ties(checkpoint.model, prompts, outputs, MOST) == 0
    texts = checkpoint.tokenizer.batch_decode(
        outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert [r.text for r in results] == texts == ["".join(writer.stream(x)) for x in items]
