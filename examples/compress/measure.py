"""Compress a third of the standard library's top-level modules, and print the ratio and speed as JSON."""

import importlib
import json
import sys
import sysconfig
import time
from pathlib import Path

codec, level = importlib.import_module(sys.argv[1]), int(sys.argv[2])
files = [path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::3]]
data = b"".join(files)

began = time.process_time()
packed = codec.compress(data, preset=level) if sys.argv[1] == "lzma" else codec.compress(data, level)
seconds = time.process_time() - began

assert codec.decompress(packed) == data
print(json.dumps({"rows": len(files), "ratio": len(data) / len(packed), "mb_per_second": len(data) / 1e6 / seconds}))
