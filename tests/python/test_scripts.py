"""What TRL's scripts use around the trainer: dataclasses, the parser, and the trainer's members."""

import copy
import dataclasses
import json
import math
import os
import pickle
import re
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
from runs import SMALL_RUN, digest, logs, variety

import zerodrift
from zerodrift import GRPOConfig, GRPOTrainer, InputError, ModelConfig, ScriptArguments
from zerodrift.config import frozen_copy, given_options
from zerodrift.options import resolve


@dataclass
class ProjectConfig(GRPOConfig):
    benchmarks: list[str] = field(default_factory=list)
    tag: str = "plain"
    beta: float = 0.04

    def __post_init__(self):
        super().__post_init__()
        self.label = f"{self.tag}-{self.prompts_per_step}"


def test_a_subclass_adds_fields_and_changes_defaults():
    config = ProjectConfig("out", tag="mine", per_device_train_batch_size=16, hub_token="secret")
    assert (config.benchmarks, config.beta, config.label) == ([], 0.04, "mine-2")
    assert {"tag", "learning_rate"} <= {one.name for one in dataclasses.fields(config)}
    assert dataclasses.asdict(config)["prompts_per_step"] == 2
    assert config.to_dict()["tag"] == "mine"
    assert "secret" not in repr(config)
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(InputError, match="Did you mean beta"):
        ProjectConfig(betta=1)


def test_replace_derives_anew_what_was_not_given():
    config = ProjectConfig(per_device_train_batch_size=16, tag="mine", vllm_mode="server")
    changed = dataclasses.replace(config, num_generations=4)
    assert (changed.prompts_per_step, changed.label) == (4, "mine-4")
    assert given_options(changed) == given_options(config) | {"num_generations": 4}


@pytest.mark.parametrize(
    "changes",
    [
        {"prompts_per_step": 1, "num_generations": 4},
        {"eval_strategy": "no", "eval_steps": 4},
        {"output_dir": "elsewhere"},
    ],
)
def test_replace_keeps_a_change_to_the_value_that_was_in_force(changes):
    assert dataclasses.replace(GRPOConfig(seed=1), **changes) == GRPOConfig(seed=1, **changes)


def test_a_subclass_default_gives_way_to_the_usual_one():
    assert ProjectConfig(**dataclasses.asdict(ProjectConfig(beta=0))).beta == 0


def test_a_subclass_refuses_a_mistyped_option_and_a_missing_field():
    @dataclass
    class Needy(GRPOConfig):
        beta: float
        tag: str

    config = Needy(beta=0.3, tag="mine")
    config.my_note = "kept"
    assert vars(config) == {"beta": 0.3, "tag": "mine", "my_note": "kept"}
    with pytest.raises(InputError, match="Did you mean learning_rate"):
        config.lerning_rate = 1
    with pytest.raises(InputError, match="Needy needs tag"):
        Needy(beta=0.3)


def test_a_subclass_keeps_its_constructor_its_setter_and_its_properties():
    class Named(GRPOConfig):
        @property
        def run_name(self):
            return f"seed-{self.seed}"

    class Doubling(GRPOConfig):
        def __init__(self, **options):
            super().__init__(beta=0.25, **options)

        def __setattr__(self, name, value):
            super().__setattr__(name, 2 * value)

    class Both(Named, Doubling):
        pass

    assert vars(frozen_copy(Both(seed=1), "grpo")) == {"beta": 0.5, "seed": 2, "run_name": "seed-2"}


def test_a_trainers_config_can_seed_another(make_trainer):
    args = make_trainer().args
    assert GRPOConfig(**vars(args)) == args
    for other in (copy.copy(args), pickle.loads(pickle.dumps(args))):
        other.seed = 7
        assert (other.seed, args.seed) == (7, GRPOConfig().seed)


def test_options_left_empty_ask_for_nothing_and_trackios_need_trackio():
    empty = GRPOConfig(lr_scheduler_kwargs="", hub_strategy=None, project=None)
    assert empty.to_dict() == GRPOConfig().to_dict()
    notices = resolve({"trackio_space_id": "someone/board"}).notices
    assert notices == ["trackio_space_id has no effect: report_to does not name trackio"]
    assert resolve({"trackio_space_id": "someone/board", "report_to": ["trackio"]}).notices == []


def test_a_config_survives_asdict():
    config = GRPOConfig(prompts_per_step=1, num_generations=2, bf16=True, rollout_interval=2)
    assert GRPOConfig(**dataclasses.asdict(config)).to_dict() == config.to_dict()


def test_a_trainer_uses_a_subclass_and_shows_it_to_callbacks(model, prompt_rows, tmp_path):
    args = ProjectConfig(tmp_path, tag="mine", **SMALL_RUN)
    trainer = GRPOTrainer(model, variety, args, prompt_rows)
    trainer.train()
    assert trainer.args.tag == "mine"
    assert json.loads((tmp_path / "run.json").read_text())["options"]["beta"] == 0.04


def parse(*words, **keywords):
    parser = zerodrift.TrlParser((ScriptArguments, ProjectConfig, ModelConfig))
    return parser.parse_args_and_config(map(str, words), **keywords)


def test_the_parser_deals_flags_and_a_file_out_to_the_dataclasses(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPE_VARIABLE", "")
    (tmp_path / "recipe.yaml").write_text(
        "env: {RECIPE_VARIABLE: 1}\ndataset_name: sums\ndtype: bfloat16\nlearning_rate: 1e-5\n"
        "seed: 1\nlora_r: 4\ntag: filed\nreport_to: [none]\n"
    )
    script, training, model = parse(
        *("--config", tmp_path / "recipe.yaml", "--seed", 2, "--use_peft", "--no_shuffle_dataset"),
        *("--vllm_mode", "server", "--benchmarks", "a", "b", "--reward-weights", 1, 0.5),
        *("--lora_target_modules", "all-linear"),
    )
    assert (script.dataset_name, model.dtype, os.environ["RECIPE_VARIABLE"]) == (
        "sums",
        "bfloat16",
        "1",
    )
    assert (type(training), training.tag, training.benchmarks) == (
        ProjectConfig,
        "filed",
        ["a", "b"],
    )
    assert given_options(training) == {
        **{"beta": 0.04, "learning_rate": 1e-5, "seed": 2, "report_to": ["none"]},
        **{"shuffle_dataset": False, "vllm_mode": "server", "reward_weights": [1, 0.5]},
    }
    adapters = zerodrift.get_peft_config(model)
    assert (adapters.r, adapters.target_modules) == (4, "all-linear")


def test_the_parser_names_what_nothing_takes(tmp_path, capsys):
    (recipe := tmp_path / "recipe.yaml").write_text("colour: red\nshape: round\n")
    with pytest.raises(InputError, match="no dataclass takes: colour, shape"):
        parse("--config", recipe)
    with pytest.raises(InputError, match="--size 3"):
        parse("--size", 3)
    assert len(parse("--config", recipe, fail_with_unknown_args=False)) == 3
    assert "colour, shape" in capsys.readouterr().err
    remaining = parse("--config", recipe, "--size", return_remaining_strings=True)[-1]
    assert remaining == ["--colour", "red", "--shape", "round", "--size"]


def test_a_model_config_gives_adapters(model, prompt_rows, tmp_path):
    assert zerodrift.get_peft_config(ModelConfig()) is None
    assert zerodrift.get_quantization_config(ModelConfig()) is None
    with pytest.raises(InputError, match="load_in_8bit"):
        zerodrift.get_quantization_config(ModelConfig(load_in_8bit=True))
    with pytest.raises(InputError, match="load_in_8bit"):
        zerodrift.get_quantization_config(ModelConfig(load_in_8bit=True, load_in_4bit=True))
    given = ModelConfig(use_peft=True, lora_r=2, lora_target_modules=["q_proj,", "v_proj"])
    adapters = zerodrift.get_peft_config(given)
    args = GRPOConfig(tmp_path, **SMALL_RUN)
    GRPOTrainer(model, variety, args, prompt_rows, peft_config=adapters).train()
    saved = json.loads((tmp_path / "final/adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"]) == (2, 32)
    assert saved["target_modules"] == ["self_attn.q_proj", "self_attn.v_proj"]


@pytest.mark.parametrize(
    ("schedule", "keywords", "shares"),
    [
        ("cosine_with_min_lr", {"min_lr_rate": 0.2}, [1, 0.6 + 0.4 * math.sqrt(0.5), 0.6]),
        ("cosine_with_min_lr", '{"min_lr": 2e-4, "num_cycles": 1}', [1, 0.6, 0.2, 0.6]),
        ("cosine_with_restarts", {"num_cycles": 2}, [1, 0.5, 1, 0.5]),
        ("polynomial", {"lr_end": 0, "power": 2}, [1, 9 / 16, 4 / 16, 1 / 16]),
        ("warmup_stable_decay", {"num_decay_steps": 2, "decay_type": "linear"}, [1, 1, 1, 0.5]),
    ],
)
def test_schedules_take_transformers_keywords(make_trainer, tmp_path, schedule, keywords, shares):
    make_trainer(lr_scheduler_type=schedule, lr_scheduler_kwargs=keywords).train()
    rates = [step["learning_rate"] for step in logs(tmp_path / "run")["metrics.jsonl"]]
    assert rates[: len(shares)] == pytest.approx([1e-3 * share for share in shares], rel=1e-12)


def test_a_script_leaves_its_metrics_its_state_and_a_card(make_trainer, tmp_path, capsys):
    trainer = make_trainer()
    metrics = trainer.train().metrics
    trainer.log_metrics("train", {"step": 4})
    trainer.accelerator.print("done")
    assert capsys.readouterr().out == "***** train metrics *****\n  step = 4\ndone\n"
    trainer.save_metrics("train", metrics)
    trainer.save_metrics("eval", {"eval_reward": np.float32(1)})
    trainer.save_state()
    trainer.create_model_card(dataset_name="someone/sums", tags="maths")

    def read(name):
        return json.loads((tmp_path / "run" / name).read_text())

    assert read("train_results.json") == metrics
    assert read("all_results.json") == metrics | {"eval_reward": 1}
    assert read("trainer_state.json")["log_history"] == trainer.state.log_history
    card = (tmp_path / "run/README.md").read_text()
    assert "datasets: someone/sums" in card and "- maths" in card
    assert str(tmp_path.parent) not in card


@pytest.mark.parametrize(
    ("method", "hook"),
    [
        ("compute_loss", "loss_type"),
        ("_generate_and_score_completions", "reward_funcs"),
        ("create_optimizer", "learning_rate"),
        ("log", "on_log"),
        ("_get_num_items_in_batch", "loss_type"),
        ("_evaluate", "on_evaluate"),
    ],
)
def test_an_override_that_would_never_run_is_refused(model, prompt_rows, method, hook):
    custom = type("Custom", (GRPOTrainer,), {method: lambda self: None})
    with pytest.raises(InputError, match=f"Custom overrides .*{method}.*{hook}"):
        custom(model, variety, train_dataset=prompt_rows)


def test_an_assignment_that_changes_nothing_is_announced_or_refused(make_trainer, capsys):
    trainer = make_trainer()
    with pytest.raises(AttributeError, match="save_model"):
        trainer.model.eval()
    ways = {"train_dataset": "new trainer", "beta": "in the config", "temperature": "in the config"}
    for name, way in ways.items():
        setattr(trainer, name, 1)
        assert re.search(f"trainer.{name} has no effect.*{way}", capsys.readouterr().err)
    for name, way in {"compute_loss": "loss_type", "args": "new trainer"}.items():
        with pytest.raises(InputError, match=f"trainer.{name} has no effect.*{way}"):
            setattr(trainer, name, 1)
    trainer.my_counter = 1
    assert (trainer.my_counter, capsys.readouterr().err) == (1, "")


def test_a_subclass_may_keep_its_own_values_and_helpers(make_trainer, model, prompt_rows, tmp_path):
    class Mine(GRPOTrainer):
        def __init__(self):
            self.model, self.seed, self.accelerator, self.said = model, 3, None, []
            super().__init__(
                model, variety, GRPOConfig(tmp_path / "mine", **SMALL_RUN), prompt_rows
            )

        def log(self, message):
            self.said.append(message)

    trainer = Mine()
    trainer.log("built")
    assert digest(trainer) == digest(make_trainer())
    assert (trainer.model, trainer.seed, trainer.said) == (model, 3, ["built"])


def test_a_model_card_leaves_a_users_readme_and_is_what_gets_uploaded(
    make_trainer, tmp_path, monkeypatch
):
    uploaded = []
    monkeypatch.setattr(
        "zerodrift.training.base_trainer.push_folder",
        lambda folder, *_, **__: uploaded.append((folder / "README.md").read_text()),
    )
    trainer = make_trainer()
    trainer.create_model_card(tags="first")
    trainer.create_model_card(tags="second")
    readme = tmp_path / "run/README.md"
    assert "- second" in readme.read_text()
    readme.write_text("My notes")
    trainer.push_to_hub(tags="third")
    assert readme.read_text() == "My notes"
    assert "- third" in uploaded[0]


def test_a_recipe_mixes_datasets_and_holds_some_rows_out(cli, model, prompt_rows, tmp_path):
    entries = []
    for name, rows in (("first", prompt_rows[:4]), ("second", prompt_rows[4:])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        entries.append({"path": str(tmp_path / name)})
    recipe = {"model_name_or_path": str(model), "datasets": entries, "test_split_size": 2}
    recipe |= {"dtype": "float32", "bf16": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | SMALL_RUN))
    flags = {"reward_funcs": "numeric", "output_dir": tmp_path / "run"}
    (result,) = cli("train", config=tmp_path / "recipe.yaml", **flags).records()
    trained = {line["prompt"] for line in logs(tmp_path / "run")["rollouts.jsonl"]}
    lines = (tmp_path / "run/eval_rollouts.jsonl").read_text().splitlines()
    held_out = {json.loads(line)["prompt"] for line in lines}
    assert (result["eval_prompts"], len(trained)) == (2, 4)
    assert json.loads((tmp_path / "run/run.json").read_text())["options"]["dtype"] == "bfloat16"
    assert trained | held_out == {row["prompt"] for row in prompt_rows}


def test_hub_strategy_is_given_each_checkpoint(make_trainer, monkeypatch):
    pushes = []
    monkeypatch.setattr(
        "zerodrift.training.base_trainer.check_push", lambda *_, **__: pushes.append("check")
    )
    monkeypatch.setattr(
        "zerodrift.training.base_trainer.push_folder",
        lambda folder, *_, **__: pushes.append(folder.name),
    )
    monkeypatch.setattr(
        "zerodrift.training.base_trainer.push_checkpoint",
        lambda folder, _, strategy, **__: pushes.append((folder.name, strategy)),
    )
    make_trainer(push_to_hub=True, hub_strategy="every_save", save_steps=2).train()
    assert pushes == ["check", *((f"checkpoint-{n}", "every_save") for n in (2, 4)), "final"]


def test_a_reward_is_found_by_its_dotted_path(make_trainer, tmp_path, monkeypatch):
    (tmp_path / "my_project").mkdir()
    (tmp_path / "my_project/scoring.py").write_text("def half(completions): return [0.5] * 8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    make_trainer(rewards="my_project.scoring.half", max_steps=1).train()
    assert logs(tmp_path / "run")["metrics.jsonl"][0]["rewards/half/mean"] == 0.5
    with pytest.raises(InputError, match="did you mean 'half'"):
        make_trainer(rewards="my_project.scoring.halve")
    with pytest.raises(InputError, match="No module named 'no_project'"):
        make_trainer(rewards="no_project.half")
