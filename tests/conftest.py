import gc
import os
from functools import cache
from pathlib import Path

import datasets
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
datasets.disable_progress_bars()
# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # imports and tokenizers make many objects that are never garbage


def pytest_collection_finish():
    """Later collections of garbage need not walk the imported libraries."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_cache():
    """A cache hit would make two runs equal for the wrong reason."""
    datasets.disable_caching()


@pytest.fixture
def needs_text_trainer():
    pytest.importorskip("transformers", minversion="5.27")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("THAT_NLP_DATA"):
        pytest.skip("THAT_NLP_DATA does not name the folder of real data")
    return Path(os.environ["THAT_NLP_DATA"])


@pytest.fixture(scope="session")
def sample_csv():
    return Path(__file__).parent.parent / "sample_data" / "Womens_Clothing_Reviews.csv"


@pytest.fixture(scope="session")
def load_tokenizer():
    """Tokenizers by name, shared between tests: copy one before changing it."""
    from transformers import AutoTokenizer

    return cache(AutoTokenizer.from_pretrained)


@pytest.fixture(scope="session")
def roberta(load_tokenizer):
    return load_tokenizer("FacebookAI/roberta-base")
