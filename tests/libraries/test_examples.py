from tests.examples import LIBRARY_PAGE, LIBRARY_SCRIPT, run_page, run_script


def test_the_page():
    run_page(LIBRARY_PAGE)


def test_the_notebook(tmp_path):
    run_script(LIBRARY_SCRIPT, tmp_path)
