"""Write a model that is already made, so that a test can interrupt just the writing."""

from gqa_fuser.files import write


def save(model, destination):
    with write.staged(destination.claim(model), force=True) as stage:
        for name, source in destination.extras.items():
            stage.add(name, source)
        stage.add_model(destination.model, model, destination.data, destination.chunk_bytes)
        stage.commit()
