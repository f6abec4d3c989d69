"""Print the settings that no other beats on both size and speed."""

import json
import sys

results = [task["params"] | task["metrics"] for task in map(json.loads, sys.stdin)]
print(f"The best trade-offs of {len(results)} settings:")
best_ratio = 0.0
for result in sorted(results, key=lambda result: -result["mb_per_second"]):
    if result["ratio"] > best_ratio:
        best_ratio = result["ratio"]
        print("  {codec:<4} level {level}  {ratio:.2f} times smaller  {mb_per_second:6.1f} MB/s".format(**result))
