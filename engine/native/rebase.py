"""Edits the patches, or moves them onto a new source, by way of a git repository of llama.cpp.

Its last commit is upstream's source, the one before is the pinned source, and our edits are not committed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .build import HERE, PATCHES, apply_patches, fetch_sdist, unpack

TREE = HERE.parents[1] / "llama.cpp"


def git(tree: Path, *args: str, check: bool = True) -> str:
    # The user's settings could sign commits, run hooks or change the form of a diff.
    env = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1", "PATH": os.environ["PATH"]}
    command = [
        "git",
        "-c",
        "user.name=expertd",
        "-c",
        "user.email=",
        "-c",
        "merge.conflictStyle=diff3",
        *args,
    ]
    return subprocess.run(command, cwd=tree, env=env, check=check, stdout=subprocess.PIPE, text=True).stdout


def commit(tree: Path, subject: str) -> None:
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--allow-empty", "--message", subject)


def copy_source(source: Path, tree: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(unpack(source, Path(folder)), tree, dirs_exist_ok=True)


def open_tree(pinned: Path, new: Path, tree: Path, patches: Path) -> None:
    """Merges the patches three-way onto `new`, and leaves markers where they conflict."""
    copy_source(pinned, tree)
    git(tree, "init", "--quiet", "--initial-branch=upstream")
    commit(tree, "The pinned source")
    git(tree, "switch", "--quiet", "--create", "expertd")
    apply_patches(tree, patches)
    commit(tree, "expertd's patches")
    git(tree, "switch", "--quiet", "upstream")
    git(tree, "rm", "--quiet", "-r", ".")
    copy_source(new, tree)
    commit(tree, "The new source")
    git(tree, "merge", "--quiet", "--squash", "expertd", check=False)


def save(tree: Path, patches: Path) -> None:
    """Writes one patch for each edited file. A patch keeps the lines that it opened with."""
    if left := git(tree, "diff", "--name-only", "--diff-filter=U").splitlines():
        sys.exit(
            f"Resolve the conflicts in {', '.join(left)}, `git add` them in {tree}, then `make patches`."
        )
    openings = {path.name: path.read_text().partition("--- a/")[0] for path in patches.glob("*.patch")}
    texts = {}
    for file in git(tree, "diff", "--name-only", "HEAD").splitlines():
        name, diff = f"{Path(file).name}.patch", git(tree, "diff", "--unified=2", "HEAD", "--", file)
        if name in texts:
            sys.exit(f"Two edited files are named {Path(file).name}, and would share a patch.")
        texts[name] = openings.get(name, "") + diff[diff.index("--- a/") :]
    for name in openings.keys() - texts.keys():
        (patches / name).unlink()
    for name, text in texts.items():
        (patches / name).write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["open", "save"])
    parser.add_argument("source", type=Path, nargs="?", help="llama-cpp-python's archive, or its folder")
    args = parser.parse_args()
    if args.action == "open":
        if TREE.exists():
            sys.exit(f"{TREE} is there already: keep its edits with `make patches`, then delete it.")
        if args.source and not args.source.exists():
            sys.exit(f"There is no {args.source}: name llama-cpp-python's source archive, or its folder.")
        open_tree(fetch_sdist(), args.source or fetch_sdist(), TREE, PATCHES)
    elif not TREE.exists():
        sys.exit(f"There is no {TREE}: run `make rebase`, and edit the files there.")
    save(TREE, PATCHES)
    print(f"The patches are those of {TREE}. After an edit there, run `make patches`.")


if __name__ == "__main__":
    main()
