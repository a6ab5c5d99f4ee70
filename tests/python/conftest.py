"""A tiny model, and short ways to train it through Python and through the command line."""

import signal
import string

import pytest
from agents import AGENT_ROWS, AGENT_RUN, calling, saying, write_agent
from runs import SMALL_RUN, SMALL_SFT, Finished, as_flags, variety, write_rows

from zerodrift import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, toy
from zerodrift.cli import main
from zerodrift.cli.commands import HOOKS, TOOLS

# A shell starts a background job with SIGINT ignored, and some tests interrupt themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
    return write_rows(tmp_path / "rows.jsonl", prompt_rows)


@pytest.fixture
def make_trainer(model, prompt_rows, tmp_path):
    """Builds a trainer on `tmp_path / run`. Keywords that it does not name are options."""

    def make(run="run", *, rewards=variety, rows=prompt_rows, model=model, **options):
        names = ("eval_dataset", "callbacks", "processing_class", *TOOLS, "agent", *HOOKS)
        arguments = {name: options.pop(name, None) for name in names}
        args = GRPOConfig(tmp_path / run, **{**SMALL_RUN, **options})
        return GRPOTrainer(model, rewards, args, rows, **arguments)

    return make


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A model that calls `add` or `double` in two turns of three."""
    return write_agent(tmp_path_factory.mktemp("agent"), calling("add", "double"))


@pytest.fixture
def make_agent(make_trainer, agent, tmp_path_factory):
    """As `make_trainer`, for episodes. With `says`, every turn of the model is that text."""

    def make(run="run", *, says=None, **options):
        model = write_agent(tmp_path_factory.mktemp("agent"), saying(says)) if says else agent
        return make_trainer(run, **{"model": model, "rows": AGENT_ROWS, **AGENT_RUN, **options})

    return make


@pytest.fixture(scope="session")
def example_rows():
    """Of uneven length."""
    return [
        {"prompt": row["prompt"], "completion": row["answer"] * (1 + 3 * index)}
        for index, row in enumerate(toy.rows()[:7])
    ]


@pytest.fixture
def make_sft(model, example_rows, tmp_path):
    """As `make_trainer`."""

    def make(run="run", *, rows=example_rows, model=model, **options):
        names = ("eval_dataset", "callbacks", "formatting_func", "peft_config")
        arguments = {name: options.pop(name, None) for name in names}
        args = SFTConfig(tmp_path / run, **{**SMALL_SFT, **options})
        return SFTTrainer(model, args, train_dataset=rows, **arguments)

    return make


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Keywords become flags."""

    def run(*words, **flags):
        capsys.readouterr()
        return Finished(main([*map(str, words), *as_flags(flags)]), *capsys.readouterr())

    return run
