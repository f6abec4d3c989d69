"""Print the opening paragraphs of standard library modules as JSON Lines."""

import ast
import json
import sysconfig
from pathlib import Path

rows = []
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
    if docstring := ast.get_docstring(ast.parse(path.read_bytes())):
        rows.append({"module": path.stem, "text": " ".join(docstring.split("\n\n")[0].split())[:400]})
rows[70]["text"] = None
for row in rows[:96]:
    print(json.dumps(row))
