_target_: classifiers.logistic.Linear
