"""`stop_strings`, from text to the token that ends a completion."""

import pytest
from runs import digest, logs
from tokenizers import Tokenizer as Pipeline
from tokenizers import decoders, models, pre_tokenizers, trainers

from zerodrift import InputError
from zerodrift.text import Tokenizer
from zerodrift.text.stop_strings import token_texts

STOPS = ["7", "a1", "=b", "]x", "cd", "e "]


def test_a_completion_is_the_unstopped_one_up_to_its_first_stop_string(cli, model, dataset_file):
    flags = {
        "model": model,
        "dataset": dataset_file,
        "max_completion_length": 60,
        "num_generations": 8,
    }
    free = cli("generate", **flags).records()
    stopped = cli("generate", "--stop_strings", *STOPS, **flags).records()
    ends = set()
    for whole, cut in zip(free, stopped, strict=True):
        text = whole["completion"]
        end = min((text.find(stop) + len(stop) for stop in STOPS if stop in text), default=None)
        assert (cut["completion"], cut["logprobs"]) == (text[:end], whole["logprobs"][:end])
        assert cut["finish_reason"] == ("stop" if end else whole["finish_reason"])
        ends |= {len(stop) for stop in STOPS if cut["completion"].endswith(stop)}
    assert ends == {1, 2}
    assert (
        cli("generate", "--stop_strings", *STOPS, max_running_sequences=3, **flags).records()
        == stopped
    )


def test_training_resumes_and_replays_with_them(make_trainer, cli, tmp_path):
    options = {"stop_strings": STOPS, "max_completion_length": 20}
    make_trainer(stop_after_steps=2, **options).train()
    with pytest.raises(InputError, match="stop_strings"):
        make_trainer(**options | {"stop_strings": "7"}).train(resume_from_checkpoint=True)
    resumed = digest(make_trainer(max_running_sequences=1, **options), resume_from_checkpoint=True)
    assert resumed == digest(make_trainer("whole", **options))
    texts = [line["completion"] for line in logs(tmp_path / "run")["rollouts.jsonl"]]
    assert {text.partition("7")[2] for text in texts if "7" in text} == {""}
    assert "verified: 4 steps" in cli("verify", tmp_path / "run").out


@pytest.mark.parametrize(("stop", "message"), [("", "an empty text"), ("a?", "cannot spell")])
def test_one_that_could_never_act_is_refused(make_trainer, stop, message):
    with pytest.raises(InputError, match=message):
        make_trainer(stop_strings=[stop])


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_tokens_spell_their_text_even_where_they_split_a_character(kind, tmp_path):
    pipeline, alphabet, special = Pipeline(models.BPE(byte_fallback=True)), [], []
    if kind == "byte-level":
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        pipeline.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
        special = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    pipeline.train_from_iterator(["a tea, the end 数"], trainer)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.load(tmp_path)
    text = "the end 故。 tea"
    ids = tokenizer.encode_completion(text)
    spellings = tokenizer.spellings()
    assert b"".join(spellings[token] for token in ids) == text.encode()
    table = token_texts(["d 故。 t"], tokenizer)
    listed = b"".join(spellings[token] if str(token) in table else b"|" for token in ids)
    assert listed.startswith("t| end 故。 t".encode())
