"""The docs' agreement with the code: the reference, links, commands, config keys and names."""

import ast
import re
import runpy
import shlex

import pytest

import softrl_jax
from softrl_jax import cli
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The changelog's upgrade steps name what is gone.
CURRENT = [page for page in PAGES if page.name != "CHANGELOG.md"]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference/generate.py"))
KEYS = {key for columns in REFERENCE["recipes"]().values() for config in columns.values() for key in config}


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", REFERENCE["PAGES"])
def test_the_reference_is_what_make_reference_writes(name):
    assert text_of(ROOT / "docs" / name) == REFERENCE["PAGES"][name]()


def test_only_keys_that_exist_are_explained():
    used = {REFERENCE["entry_for"](key) for key in KEYS}
    assert REFERENCE["MEANINGS"].keys() - used == {"verifier.server.key_variable"}  # An option in Python alone.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose_of(page)):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_every_page_and_picture_is_linked():
    links = " ".join(link for page in PAGES for link in re.findall(r"\]\(([^)]+)\)", text_of(page)))
    files = [*(ROOT / "docs").glob("*.md"), *(ROOT / "docs/images").iterdir()]
    assert [file.name for file in files if file.name not in links] == []


@pytest.mark.parametrize("page", CURRENT, ids=lambda page: page.name)
def test_the_keys_files_and_names_in_prose_exist(page):
    sections = {key.partition(".")[0] for key in KEYS if "." in key}
    for code in re.findall(r"`([^`]+)`", prose_of(page)):
        key = re.fullmatch(r"(?:--config\.)?([a-z]+)(\.[\w.]+)(?:=.*)?", code)
        if key and key[1] in sections and not key[2].endswith(("json", "jsonl", ".py", "down_proj")):
            assert any(f"{known}.".startswith(f"{key[1]}{key[2]}.") for known in KEYS), code
        if re.fullmatch(r"\w+/[\w/]+\.(py|csv|txt|sh)", code):
            assert (ROOT / code).exists() or (ROOT / "softrl_jax" / code).exists(), code
        if name := re.match(r"(softrl_jax|verifiers)\.(\w+)", code):
            assert hasattr(softrl_jax if name[1] == "softrl_jax" else softrl_jax.verifiers, name[2]), code


@pytest.mark.parametrize("page", CURRENT, ids=lambda page: page.name)
def test_commands_name_experiments_flags_configs_and_keys_that_exist(page):
    lines = "".join(blocks_of(page, "sh")).replace("\\\n", " ").splitlines()
    for _, command, *words in (shlex.split(line, comments=True) for line in lines if line.startswith("softrl ")):
        source = text_of(ROOT / f"experiments/{command}.py") + text_of(ROOT / "softrl_jax/cli.py")
        flags = dict(word.partition("=")[::2] for word in words if re.match(r"--\w", word))
        overrides = {flag.removeprefix("--config."): flags.pop(flag) for flag in list(flags) if "." in flag}
        assert [flag for flag in flags if f'"{flag}"' not in source] == []
        if "--config" in flags:
            cli.load_config(flags["--config"], overrides)


@pytest.mark.parametrize("page", CURRENT, ids=lambda page: page.name)
def test_python_blocks_import_what_exists(page):
    for block in blocks_of(page, "python"):
        imports = [node for node in ast.parse(block).body if isinstance(node, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), page.name, "exec"), {})
