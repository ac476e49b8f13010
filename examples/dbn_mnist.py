"""Pretrain and fine-tune Hinton and Salakhutdinov's 784-500-500-2000-10 network on MNIST."""

import time
from functools import partial

from picture import save_picture
from rbm_common import add_validation, held_out, make_parser, rows, start

import deeplayer as dl

BATCH = 200
WARM_UP = 200  # updates


def momentum(rbm: dl.RBM) -> dl.Optimizer:
    """Larger steps than the default ones, reached slowly, so that no unit is switched off."""
    return dl.Momentum(rbm, 100 / (rbm.visible + rbm.hidden), schedule=dl.WarmUp(1000))


def main() -> None:
    parser = add_validation(make_parser(__doc__, "dbn_mnist", epochs=40))
    parser.add_argument("--pretrain-epochs", type=int, default=15, help="for each RBM")
    started = time.perf_counter()
    options, data = start(parser)
    data = held_out(data) if options.validate else data
    x = rows(data.train_images)

    dbn = dl.DBN([784, 500, 500, 2000])
    dl.pretrain(
        dbn,
        x,
        epochs=options.pretrain_epochs,
        optimizer=momentum,
        sample_visible=False,
        weight_decay=2e-4,
    )

    model = dbn.classifier(10, dropout=0.2, input_dropout=0.25)
    schedule = dl.WarmUp(WARM_UP, then=dl.CosineSchedule(options.epochs * len(x) // BATCH + 1))
    history = dl.fit(
        model,
        x,
        data.train_labels,
        loss=partial(dl.CrossEntropy, smoothing=0.1),
        optimizer=dl.Adam(model, lr=3e-3, schedule=schedule),
        epochs=options.epochs,
        batch_size=BATCH,
    )

    logits = dl.predict(model, rows(data.test_images))
    error = (logits.argmax(axis=1) != data.test_labels).mean()
    name = "Validation" if options.validate else "Test"
    print(f"{name} error: {error:.2%}, after {time.perf_counter() - started:.0f} s")
    if not options.validate:
        save_picture(options.picture, history, data, logits)


if __name__ == "__main__":
    main()
