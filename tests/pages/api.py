"""docs/api.md: the public names, with their signatures and docstrings.

The source is read and not imported, since Ray and TorchX may not be installed.
"""

import ast
import re
import textwrap

import hpcddp
from tests.launching import ROOT
from tests.pages.markdown import page

FIRST = "init World watch check_parity parallelize Engine Hook save_checkpoint resume load_weights all_gather".split()
# The public methods. A class's others are for hpcddp itself.
METHODS = {
    "Engine": "forward_backward forward_backward_parts backward step train_step skip loss grad_norm metrics evaluate "
    "add_hook",
    "Hook": "before_step on_gradients between_updates after_step",
    "Llm": "loss_terms",
    "Predictions": "log_probs mean_log_probs cross_entropy starting_log_probs pair_sums pair_means over_pairs scores",
}
ELSEWHERE = {
    "Predictions": "workloads.llm.objective",
    "torch_trainer": "integrations.ray",
    "job": "integrations.torchx",
}


def definition(module, name):
    path = ROOT / "hpcddp" / module.replace(".", "/")
    path = path / "workload.py" if path.is_dir() else path.with_suffix(".py")
    return member(ast.parse(path.read_text()), name)


def member(node, name):
    return next(each for each in node.body if getattr(each, "name", None) == name)


def signature(name, function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args))
    is_property = any("property" in ast.unparse(each) for each in function.decorator_list)
    return (
        "```python\n"
        + textwrap.fill(name if is_property else f"{name}({arguments})", 100, subsequent_indent="    ")
        + "\n```"
    )


def described(node):
    """A docstring as Markdown, with its arguments as a list."""
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", ast.get_docstring(node).replace("Args:\n", ""), flags=re.M)
    return re.sub(r"^ +", "  ", text, flags=re.M)


def section(module, name, prefix):
    node = definition(module, name)
    yield f"## `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield signature(f"{prefix}.{name}", node)
    yield described(node)
    for method in METHODS.get(name, "").split():
        yield signature(f"{name}.{method}", member(node, method))
        yield described(member(node, method))


def text():
    names = [*FIRST, *(name for name in hpcddp.__all__ if name not in FIRST)]
    return page(
        "The Python API",
        "the docstrings of the public names. [The guide](library.md) shows them in use",
        *(part for name in names for part in section(hpcddp._HOMES[name], name, "hpcddp")),
        *(part for name, module in ELSEWHERE.items() for part in section(module, name, f"hpcddp.{module}")),
    )
