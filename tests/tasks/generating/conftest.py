import pytest

import trtsmith


@pytest.fixture(scope="session")
def generators():
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    import generators

    return generators


@pytest.fixture(scope="session")
def exported(generators, tmp_path_factory):
    """Gives the folder of a tiny model by its name, and the result of its export."""
    made = {}

    def export(name, **options):
        if name not in made:
            source = getattr(generators, name)((folder := tmp_path_factory.mktemp(name)) / "source")
            result = trtsmith.export(source, folder / "m.bundle", max_tokens=12, batch=2, **options)
            made[name] = source, result
        return made[name]

    return export
