"""Write the demo models for SGLang, with plans. A script, since SGLang replaces transformers' config classes."""

import sys
from pathlib import Path

from ...helpers import ROOT

sys.path.append(str(ROOT / "scripts"))

from ..models import FAMILIES, rewrite, write_model


def main(root):
    for family in FAMILIES:
        is_mamba2 = family in ("nemotron_h", "granitemoehybrid")
        statistics = write_model(root / family, family, bits=12, window=4, equal_layers=is_mamba2)
        statistics.plan(6).save_pretrained(root / family / "narrow")
    rewrite(root / "nemotron_h", lambda config, _: config.update(mamba_n_groups=config["n_groups"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
