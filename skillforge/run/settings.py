"""From a command line to a config: recipes by name, paths, the run folder, and what a resume may change."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from importlib.resources import files
from pathlib import Path
from typing import Any

from slugify import slugify

from skillforge.core.config import (
    ALGORITHM_PATHS,
    ENV_DATA_KEYS,
    ENV_PATHS,
    Override,
    anchored,
    apply_overrides,
    flat_keys,
    overridden_keys,
    read_settings,
    unknown,
    validate,
)
from skillforge.core.errors import InputError
from skillforge.forge.upgrade import upgraded_settings
from skillforge.records.folder import CONFIG, MARKER
from skillforge.rollout.config import RolloutConfig
from skillforge.rollout.environments import EnvConfig
from skillforge.run.config import FUNCTION, RunConfig

_UPDATE = "learning_rate schedule clip* kl tie_share distil* updates max_grad_norm loss staleness"
_NOT_FOR_A_FUNCTION = {
    "model": "name precision *_tokens",
    "api": "*",
    "eval": "temperature",
    "grpo": "advantage reward* invalid_penalty normalise_over",
    "rollout": "actions* examples think max_reply_tokens template_options* tool_format",
}
_NEEDS_A_SERVER = "api_key_env extra_body max_tokens_field"


def _rules(config: RunConfig, command: str) -> Iterator[tuple[Any, str, str, str]]:
    """If the first holds, then these keys of this section are idle, for this reason."""
    forge, grpo, vllm = config.forge, config.grpo, config.vllm
    yield True, "forge", " ".join(forge.idle_keys), f"under forge.credit={forge.credit}"
    yield grpo.advantage != "gigpo", "grpo", "gamma step_weight", "unless grpo.advantage=gigpo"
    yield ":" in grpo.advantage, "grpo", "normalise_over", "with an advantage of your own"
    yield not grpo.distil, "grpo", "distil_wins", "with grpo.distil=0"
    unweighed = grpo.distil and grpo.distil_wins == "helped" and forge.credit != "paired"
    yield unweighed, "grpo", "distil", f"under forge.credit={forge.credit}, unless grpo.distil_wins=all"
    yield not config.model.lora_rank, "model", "lora_alpha lora_layers", "with model.lora_rank=0"
    yield config.skills.top_k is not None, "skills", "prompt_tokens", "with skills.top_k"
    yield config.skills.retrieval == "type", "skills", "embedder", "with skills.retrieval=type"
    yield not config.rollout.list_actions, "rollout", "actions_first", "with rollout.list_actions=false"
    yield vllm.mode != "server", "vllm", "base_url", "unless vllm.mode=server"
    yield vllm.mode != "colocate", "vllm", "memory_share sleep", "unless vllm.mode=colocate"
    yield vllm.mode == "off" and not grpo.staleness, "vllm", "max_correction", "without vLLM or staleness"
    yield not config.teacher.base_url, "teacher", _NEEDS_A_SERVER, "without teacher.base_url"
    yield config.api, "model", "name precision lora_* *_tokens", "with api, whose model plays instead"
    yield config.api, "vllm", "mode", "with api, whose model plays instead"
    judged = command != "train" and getattr(config.env, "judge", None)
    yield (
        not (config.api or config.teacher.base_url or judged),
        "forge",
        "token_budget",
        "with no model behind an API",
    )
    for section, names in _NOT_FOR_A_FUNCTION.items():
        yield config.env.name == FUNCTION, section, names, "with a function, which calls a model of its own"
    yield command == "train", "forge", "budget", "under `train`, whose length is grpo.steps"
    if command in ("forge", "eval"):
        why = f"under `{command}`, which trains nothing"
        yield True, "grpo", _UPDATE, why
        yield True, "model", "lora_* activation_checkpointing", why
        yield config.cold_start.epochs, "cold_start", "*", why
    if command == "forge" and (forge.rule.compares_arms or forge.budgeted):
        yield config.pre_retirement.tasks, "pre_retirement", "*", "under `forge`, whose first cycle does that"
        yield True, "grpo", "temperature", "under `forge`, which plays at eval.temperature"
        yield (
            forge.budgeted,
            "eval",
            "every tasks split",
            "under a budget, which plays validation tasks alone",
        )
    yield command == "eval", "forge", "*budget", "under `eval`, which --tasks bounds"


def refuse_idle_for_a_harness(rollout: RolloutConfig) -> None:
    for key in ("history", "examples", "list_actions", "max_observation_chars", "chinese_is_invalid"):
        if getattr(rollout, key) != getattr(RolloutConfig(), key):
            raise InputError(
                f"rollout.{key} has no effect with a harness, whose agent writes its own prompts."
            )


def why_idle(key: str, config: RunConfig, command: str = "") -> str | None:
    for holds, section, names, why in _rules(config, command):
        if holds and any(fnmatch(key, f"{section}.{name}") for name in names.split()):
            return why
    return None


def refuse_idle(
    config: RunConfig,
    written: Mapping[str, Any],
    overrides: Sequence[Override],
    command: str,
    stored: Mapping[str, Any],
    where: str,
) -> None:
    """A file may serve several commands and overrides, so its keys must be idle in it alone as well.

    What turns a thing off, or repeats the `stored` value of a resumed run, asks for nothing.
    """
    values, defaults = (dict(flat_keys(each.model_dump(mode="json"))) for each in (config, RunConfig()))
    typed = dict(flat_keys(apply_overrides({}, overrides)))
    alone = config
    with suppress(InputError):  # The file may be incomplete without its overrides.
        alone = validate(RunConfig, written, where)
    # A copy of a run's config lists every key, whether its user meant it or not.
    listing = written.keys() >= RunConfig.model_fields.keys()
    in_file = [key for key, _ in flat_keys(written) if not (listing and values.get(key) == defaults.get(key))]
    for key in [*typed, *(key for key in in_file if why_idle(key, alone))]:
        repeated = key in stored and stored[key] == values.get(key)
        turned_off = str(values.get(key)) in ("None", "False", "off")
        if not (repeated or turned_off) and (why := why_idle(key, config, command if key in typed else "")):
            raise InputError(f"{where}: {key} has no effect {why}. Remove it.")


DEMO = "demo"
DEFAULT_BUDGET = 1000
"""The episodes of a paid `forge` whose settings name none of `_BOUNDS`."""
_CYCLES_WORTH, _WIDE_CYCLE = 8, 24
"""A budget in cycles' episodes, the verdict's included, and the teacher's requests in one cycle."""
_BOUNDS = {"forge.budget", "forge.token_budget", "grpo.steps"}
_TEACHER = ("teacher.model", "teacher.base_url", "teacher.api_key_env")
_RECIPES = Path(str(files("skillforge_configs")))
_PATHS = (("skills", "path"), ("skills", "embedder"), ("cold_start", "demonstrations"), ("model", "name"))
INCIDENTAL = (
    *("output_dir", "wandb.*", "checkpoint.*", "vllm.*", "env.workers", "env.timeout", "env.retriever_*"),
    *("env.concurrency", "env.url"),
    *("model.threads", "model.batch_tokens", "model.activation_checkpointing", "model.share_prefixes"),
    *("rollout.batch_size", "rollout.exact", "rollout.retries", "model.cache_tokens"),
    *(
        f"{chat}.{key}"
        for chat in ("teacher", "api", "env.judge")
        for key in ("base_url", "api_key_env", "timeout", "retries", "concurrency")
    ),
)
"""Keys that say where and how fast a run goes, and not what it does."""
_MAY_CHANGE = (
    *INCIDENTAL,
    *(f"env.{key}" for key in ENV_DATA_KEYS),
    *("grpo.steps", "grpo.learning_rate", "cold_start.learning_rate", "eval.every"),
    *("rollout.max_prompt_tokens", "model.precision", "forge.guard", "teacher.*", "grpo.staleness"),
    *("forge.budget", "forge.token_budget"),
)
_SETTLED_AT_THE_START = (
    *("forge.credit", "forge.gate", "skills.retrieval", "forge.budget", "forge.token_budget"),
    *("forge.every", "forge.max_mutations"),
    *("rollout.max_reply_tokens", "eval.temperature", "api.max_tokens", "teacher.max_tokens"),
    *("env.context", "skills.top_k", "forge.mutation_prompt", "forge.addition_prompt"),
    *("grpo.distil", "grpo.tie_share"),
)
"""Their defaults depend on the tasks, the command or the release."""


def split_words(words: Sequence[Override]) -> tuple[str | None, list[Override]]:
    """`[CONFIG] [key=value ...]`"""
    if words and isinstance(words[0], str) and ("=" not in words[0] or Path(words[0]).exists()):
        return words[0], list(words[1:])
    return None, list(words)


def find_config(name: str) -> Path:
    """A file, or the name of a recipe that ships with SkillForge."""
    if (path := Path(name).expanduser()).is_file():
        return path
    recipes = {
        recipe.relative_to(_RECIPES).with_suffix("").as_posix(): recipe
        for recipe in (*_RECIPES.glob("*.yaml"), *_RECIPES.glob("[cg]pu/*.yaml"))
    }
    recipe = recipes.get(name.removeprefix("configs/").removesuffix(".yaml"))
    if not recipe:
        raise InputError(f"{name}: no such config file, and an {unknown('recipe', name, recipes)}.")
    return recipe


def read_config(
    path: Path,
    overrides: Sequence[Override] = (),
    command: str = "",
    resumed: Mapping[str, Any] | None = None,
    *,
    checked: bool = True,
) -> RunConfig:
    """`resumed` is the stored config of a run that goes on. What it settled at its start still holds."""
    written, earlier = _written(path, overrides), dict(flat_keys(upgraded(resumed or {})))
    where = f"{path} with its overrides" if overrides else str(path)
    where = "The settings" if _own_environment(path, overrides) else where
    given = dict(flat_keys(settings := _anchored(written, overrides, path.parent)))
    if resumed and upgraded_settings(resumed.get("forge")) != resumed.get("forge") and "forge" in settings:
        settings["forge"] = upgraded_settings(settings["forge"])  # It may be started again as it first was.
    own_teacher = (
        settings.get("api") and given.keys().isdisjoint(_TEACHER[:2]) and not _teaches_itself(earlier)
    )
    for key in {*_SETTLED_AT_THE_START, *(_TEACHER if own_teacher else ())} & earlier.keys() - given.keys():
        section, name = key.split(".")
        settings[section] = {**(settings.get(section) or {}), name: earlier[key]}
    if command == "forge" and settings.get("api") and not resumed and not given.keys() & _BOUNDS:
        settings = apply_overrides(settings, [f"forge.budget={DEFAULT_BUDGET}"])
    config = validate(RunConfig, settings, where)
    if command == "forge" and not resumed and (wide := _wide_cycles(config)):
        config = validate(RunConfig, settings | {"forge": wide | settings["forge"]}, where)
    if checked:
        refuse_idle(config, {} if _is_stored(path) else written, overrides, command, earlier, where)
    return config


def _wide_cycles(config: RunConfig) -> dict[str, int]:
    """A round of requests to a provider takes as long for 100 as for 10, so a budget goes in few rounds."""
    forge, grpo = config.forge, config.grpo
    if not ((config.api or config.env.name == FUNCTION) and forge.budget and forge.rule.tries_drafts):
        return {}
    steps = max(round(forge.budget / (_CYCLES_WORTH * grpo.tasks * grpo.group_size)), 1)
    return {"every": steps, "max_mutations": _WIDE_CYCLE} if steps < forge.every else {}


def _is_stored(path: Path) -> bool:
    return path.name == CONFIG and (path.parent / MARKER).is_file()


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or an export's settings, as they must read today to mean what they did."""
    if grpo := stored.get("grpo"):  # Earlier releases scored every turn, and distilled none.
        stored = {**stored, "grpo": {"tie_share": 1.0, "distil": 0.0, **grpo}}
    if "forge" in stored:
        stored = {**stored, "forge": upgraded_settings(stored["forge"])}
    rollout, env = dict(stored.get("rollout") or {}), stored.get("env") or {}
    if rollout.pop("overlap", None) is None:  # Only versions 1 and 2 of a run list that key.
        return dict(stored)
    # Their data sets showed the question alone, and held tasks out by that text.
    as_it_was = {"env": {"context": [], **env}} if env.get("name") == "dataset" else {}
    return {**stored, "rollout": rollout, **as_it_was}


def _written(path: Path, overrides: Sequence[Override]) -> dict[str, Any]:
    """What the file says, less the parts of a recipe that the overrides have made wrong."""
    if _own_environment(path, overrides):
        return {}
    settings = read_settings(path, RunConfig)
    typed, teacher = overridden_keys(overrides), settings.get("teacher")
    if "api.base_url" in typed and isinstance(teacher, dict) and typed.isdisjoint(_TEACHER[:2]):
        local = path.is_relative_to(_RECIPES) and not teacher.get("base_url")
        if local or (_is_stored(path) and _teaches_itself(dict(flat_keys(settings)))):
            settings["teacher"] = {k: v for k, v in teacher.items() if f"teacher.{k}" not in _TEACHER}
    return upgraded(settings) if settings.keys() >= RunConfig.model_fields.keys() else settings


def _own_environment(path: Path, overrides: Sequence[Override]) -> str:
    """The environment that replaces the demo's, if one does. None of the demo's settings would suit it."""
    env = apply_overrides({}, overrides).get("env")
    name = str(env.get("name") or "") if isinstance(env, dict) and path.samefile(find_config(DEMO)) else ""
    return "" if name.strip().lower() == EnvConfig().name else name


def _teaches_itself(flat: Mapping[str, Any]) -> bool:
    """Such a run's teacher follows `api` to a new address. Any other run keeps its own."""
    return all(flat.get(key) == flat.get(key.replace("teacher", "api")) for key in _TEACHER[:2])


def _anchored(settings: Mapping[str, Any], overrides: Sequence[Override], folder: Path) -> dict[str, Any]:
    """A relative path in the file is looked for beside the file first. One in an override is not."""
    teacher = apply_overrides(settings, overrides).get("teacher")
    # A server's name for its model is no path, even if a folder here is called the same.
    served = isinstance(teacher, dict) and teacher.get("base_url")
    keys = (*_PATHS, *ENV_PATHS, *ALGORITHM_PATHS, *([] if served else [("teacher", "model")]))
    return anchored(apply_overrides(anchored(dict(settings), keys, folder), overrides), keys, Path.cwd())


def config_for_run(words: Sequence[Override], *, resume: bool, frozen: bool = False) -> RunConfig:
    """The config that `train` or `forge` was asked for, with its folder decided."""
    name, overrides = split_words(words)
    if name and resume and Path(name, CONFIG).is_file():
        name, overrides = None, [*overrides, f"output_dir={name}"]
    path = find_config(name or DEMO)
    # Only the folder is read here, since the other keys may belong to a stored config.
    chosen = apply_overrides(read_settings(path, RunConfig), overrides).get("output_dir")
    title = (
        slugify(_own_environment(path, overrides).rpartition(":")[2].removesuffix(" object>")) or path.stem
    )
    folder = Path(str(chosen)).expanduser() if chosen else default_folder(title, resume)
    resumed = read_settings(folder / CONFIG) if resume and (folder / CONFIG).is_file() else None
    if resumed and not name:
        path = folder / CONFIG
    return read_config(path, [*overrides, f"output_dir={folder}"], "forge" if frozen else "train", resumed)


def default_folder(name: str, resume: bool, parent: Path = Path("runs")) -> Path:
    """runs/NAME, runs/NAME-2 and so on: the first that is free or, to resume, the last that is not."""
    folder, number = parent / name, 1
    while folder.exists():
        number += 1
        following = parent / f"{name}-{number}"
        if resume and not following.exists():
            break
        folder = following
    return folder


def changed_keys(stored: Mapping[str, Any], config: RunConfig, ignored: Sequence[str]) -> list[str]:
    earlier = validate(RunConfig, upgraded(stored), f"{config.output_dir}/config.yaml")
    if not config.skills.retrieval:  # It is settled once the tasks are read.
        ignored = [*ignored, "skills.retrieval"]
    before, after = (dict(flat_keys(each.model_dump(mode="json"))) for each in (earlier, config))
    return [
        f"{key} (was {before.get(key)!r}, now {after.get(key)!r})"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not any(fnmatch(key, pattern) for pattern in ignored)
    ]


def check_resumable(stored: Mapping[str, Any], config: RunConfig) -> None:
    improves = ("forge.mutation",) * (config.forge.credit == "audit" and config.forge.mutation)
    if fixed := changed_keys(stored, config, (*_MAY_CHANGE, *improves)):
        raise InputError(
            f"{config.output_dir}: a resumed run may not change {', '.join(fixed)}. "
            f"To go on as it was, pass only {config.output_dir} --resume."
        )
