import ast
from pathlib import Path

import plainnet

SOURCE = Path(plainnet.__file__).parent
DOWNWARDS = ["cli", "training", "analysis", "model", "data", "devices", "runtime", "engine", "nets"]


def test_imports_point_one_way():
    """Top-level modules that are not listed are below everything."""
    level = {name: index for index, name in enumerate(DOWNWARDS)}
    for file in set(SOURCE.rglob("*.py")) - set(SOURCE.glob("__*.py")):
        own = level.get(file.relative_to(SOURCE).parts[0].removesuffix(".py"), len(level))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("plainnet."):
                assert level.get(node.module.split(".")[1], len(level)) >= own, f"{file} imports {node.module}"
