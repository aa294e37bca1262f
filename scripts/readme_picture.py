"""Redraw docs/images/recommend.png, the top of an HTML page: `python -m scripts.readme_picture`."""

import tempfile
from pathlib import Path

from PIL import Image, ImageChops, ImageOps

import specplan
from scripts.chromium import run_chromium
from specplan.render.html import page_for

ROOT = Path(__file__).parent.parent
PICTURE = ROOT / "docs/images/recommend.png"
SETTINGS = {"method": "eagle3", "gpu": "h200", "engine": "vllm", "batch": 4, "context": "32k", "alpha": 0.7}
_ONLY_THE_TOP = "<style>section ~ section, figcaption, footer { display: none }</style>"
_MARGIN = 36


def main() -> None:
    result = specplan.recommend(model=ROOT / "examples/qwen3-32b.json", **SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "page.html"), Path(folder, "page.png")
        page.write_text(page_for(result) + _ONLY_THE_TOP)
        size = ("--window-size=1000,900", "--force-device-scale-factor=1.6", "--disable-lcd-text")
        run_chromium(page, f"--screenshot={shot}", *size)
        image = Image.open(shot).convert("RGB")
    image = ImageOps.expand(image.crop(ImageChops.invert(image).getbbox()), _MARGIN, "white")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE.relative_to(ROOT)}: {PICTURE.stat().st_size / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
