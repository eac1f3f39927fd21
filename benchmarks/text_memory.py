"""Peak memory and time of reading `--text`, by the file's size and form.

python -m benchmarks.text_memory [MEGABYTES ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import SMOL, python
from sparkport.calibration.data.corpus import BUILT_IN

READ = f"""
import sys
from pathlib import Path
from sparkport.calibration.data.corpus import read_corpus
from sparkport.models.source import open_checkpoint
read_corpus([Path(sys.argv[1])], open_checkpoint("{SMOL}").tokenizer(), 2048, from_start=sys.argv[2] == "eval")
"""


def main(sizes: list[float]) -> None:
    prose = " ".join((BUILT_IN / "english.txt").read_text("utf-8").split())
    records = [json.dumps({"text": prose[at : at + 1000]}) for at in range(0, len(prose), 1000)]
    forms = {
        "one-line.txt": ("", prose, ""),
        "one-line.json": ("[", ",".join(records) + ",", records[0] + "]"),
        "lines.jsonl": ("", "\n".join(records) + "\n", ""),
    }
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in sizes:
            for name, (opening, body, end) in forms.items():
                path, copies = Path(folder, name), max(1, int(megabytes * 1e6 / len(body.encode())))
                with path.open("w", encoding="utf-8") as file:
                    file.writelines([opening, *[body] * copies, end])
                for use in ("calibration", "eval"):
                    print(f"{megabytes:g} MB, {name}, {use}: {python('-c', READ, path, use)}", flush=True)
                path.unlink()


if __name__ == "__main__":
    main([float(size) for size in sys.argv[1:]] or [0.1, 30, 1070])
