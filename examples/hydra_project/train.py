"""An ordinary Hydra project. It knows nothing of the sweep."""

import logging

import hydra
import numpy as np
from omegaconf import DictConfig

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg: DictConfig) -> None:
    # Points inside and outside a circle.
    points = np.random.default_rng(0).normal(size=(1200, 2))
    labels = np.linalg.norm(points, axis=1) > 1.2

    model = hydra.utils.instantiate(cfg.model)
    for epoch in range(1, cfg.epochs + 1):
        for rows in np.split(np.arange(1000), 20):
            model.update(points[rows], labels[rows], cfg.optim.lr, cfg.optim.weight_decay)
        np.save("weights.npy", model.weights)
        log.info("epoch %d: val loss %.5f", epoch, model.loss(points[1000:], labels[1000:]))


if __name__ == "__main__":
    main()
