import pandas as pd
import pytest


@pytest.fixture
def table_path(generated_data_directory):
    return generated_data_directory / "questionnaire.csv"


@pytest.fixture
def table(table_path):
    return pd.read_csv(table_path)
