"""llama-server's environment variables, as the flags that they stand for."""

from collections.abc import Iterator, Mapping

from expertd.server.settings import llama_unsupported
from expertd.server.settings.spellings import FLAGS, takes_value
from expertd.server.settings.types import FALSE, TRUE

KEY = "LLAMA_API_KEY"
PREFIX = "LLAMA_ARG_"

# Every other variable is named after a long flag.
RENAMED = {
    "BATCH": "--batch-size",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "N_PARALLEL": "--parallel",
    "NO_ENDPOINT_SLOTS": "--no-slots",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "STATIC_PATH": "--path",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "UBATCH": "--ubatch-size",
}


def flag_of(variable: str) -> str:
    name = variable.removeprefix(PREFIX)
    return "--api-key" if variable == KEY else RENAMED.get(name) or f"--{name.lower().replace('_', '-')}"


def opposite(flag: str) -> str:
    return flag.replace("--no-", "--", 1) if flag.startswith("--no-") else flag.replace("--", "--no-", 1)


def read(environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """The variable, flag and value of each that asks for something. A later one wins."""
    variables = [name for name in environ if name == KEY or name.startswith(PREFIX)]
    # As in llama-server, a negation beats its opposite, and a repo beats a path.
    for variable in sorted(variables, key=lambda name: ("_NO_" in name or "_HF_" in name, name)):
        flag, value = flag_of(variable), environ[variable]
        has_opposite = opposite(flag) in llama_unsupported.FLAGS or (
            opposite(flag) in FLAGS and not takes_value(opposite(flag))
        )
        if flag.startswith("--no-") and has_opposite:  # llama-server asks only whether it is set
            yield variable, flag, TRUE[0]
        elif not takes_value(flag) and value.strip().lower() in FALSE:
            if has_opposite:
                yield variable, opposite(flag), TRUE[0]
        elif value:
            yield variable, flag, value
