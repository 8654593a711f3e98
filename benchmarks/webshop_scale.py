"""What a large WebShop catalogue costs, in CPU time, memory and disk, on Linux.

python benchmarks/webshop_scale.py DATA SCRATCH [--copies 10 100 1180]

DATA's 1,000 products are repeated under new ASINs. 1,180 copies need about 8 GB in SCRATCH while this runs.
"""

import argparse
import json
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from skillforge.core.files import read_json
from skillforge_envs.webshop import WebShop

SEARCHES = 50


def write_copies(data: Path, folder: Path, copies: int) -> None:
    products = read_json(data / "items_shuffle_1000.json")
    annotations = read_json(data / "items_ins_v2_1000.json")
    with (
        (folder / "items_shuffle.json").open("w") as listed,
        (folder / "items_ins_v2.json").open("w") as annotated,
    ):
        listed.write("[")
        annotated.write("{")
        for number in range(copies * len(products)):
            product, asin, comma = products[number % len(products)], f"C{number:09d}", "," if number else ""
            listed.write(comma + json.dumps(product | {"asin": asin}))
            annotated.write(f'{comma}"{asin}":{json.dumps(annotations.get(product["asin"], {}))}')
        listed.write("]")
        annotated.write("}")


def open_shop(folder: Path) -> str:
    started = time.process_time()
    shop = WebShop(folder, catalogue="full")
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    opening = f"{time.process_time() - started:.1f} s, {kilobytes * 1024 / 1e9:.2f} GB"
    searches = []
    for task in shop.tasks("test")[:SEARCHES]:
        action = shop.baseline(task, shop.reset(task))
        started = time.process_time()
        shop.step(action)
        searches.append(time.process_time() - started)
    return (
        f"{opening}; a search {1000 * median(searches):.1f} ms; {len(shop.tasks('train')):,} training goals"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[10, 100, 1180])
    args = parser.parse_args()
    for copies in args.copies:
        with TemporaryDirectory(dir=args.scratch) as name:
            folder, cache = Path(name), Path(name, "cache")
            os.environ["SKILLFORGE_CACHE"] = str(cache)
            write_copies(args.data, folder, copies)
            print(f"{copies:,} copies")
            for label in ("first start", "later start"):
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    print(f"  {label}: {process.submit(open_shop, folder).result()}", flush=True)
            print(f"  cache: {sum(path.stat().st_size for path in cache.rglob('*')) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
