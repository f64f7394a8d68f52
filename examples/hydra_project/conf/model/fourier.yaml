_target_: classifiers.logistic.Fourier
features: 64
