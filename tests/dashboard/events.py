"""Events for a journal that a test fills by hand."""


def lease(journal, number, slot=0, **params):
    if str(number) not in journal.state.trials:
        journal.record("trial", number=number, repeat=0, draw={}, params=params)
    journal.record("leased", trial=str(number), slot=slot)
    journal.record("started", trial=str(number), step=0, total_steps=10)
    journal.sync()


def validate(journal, number, step, loss):
    outcome = {"metrics": {"val/loss": loss}, "proceed": True, "best": True}
    journal.record("validated", trial=str(number), step=step, **outcome)
    journal.sync()
