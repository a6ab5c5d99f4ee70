"""A tiny model, and short ways to train it through Python and through the command line."""

import json
import string

import pytest
from runs import SMALL_RUN, Finished, as_flags, variety

from zerodrift import GRPOConfig, GRPOTrainer, toy
from zerodrift.cli import main

CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A mixture of experts with a token for each of a few characters, and a chat template."""
    folder = tmp_path_factory.mktemp("model")
    toy.write_model(folder, string.digits + string.ascii_lowercase + "=[] ", hidden_size=32)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def prompt_rows():
    return toy.rows()[:6]


@pytest.fixture
def dataset_file(tmp_path, prompt_rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in prompt_rows))
    return path


@pytest.fixture
def make_trainer(model, prompt_rows, tmp_path):
    """Builds a trainer on `tmp_path / run`. Keywords that it does not name are options."""

    def make(run="run", *, rewards=variety, rows=prompt_rows, model=model, **options):
        names = ("eval_dataset", "callbacks", "processing_class")
        arguments = {name: options.pop(name, None) for name in names}
        args = GRPOConfig(tmp_path / run, **{**SMALL_RUN, **options})
        return GRPOTrainer(model, rewards, args, rows, **arguments)

    return make


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Keywords become flags."""

    def run(*words, **flags):
        capsys.readouterr()
        return Finished(main([*map(str, words), *as_flags(flags)]), *capsys.readouterr())

    return run
