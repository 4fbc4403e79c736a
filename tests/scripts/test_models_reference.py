from scripts import models_reference


def test_the_page_of_models_is_current():
    assert models_reference.PAGE.read_text("utf-8") == models_reference.page(), "run scripts/models_reference.py"
