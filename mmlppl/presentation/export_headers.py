"""Recognise an earlier export by its header, since CSV has no metadata field."""

import csv
import json
import re
from pathlib import Path

_PREFIX_SIZE = 1_000_000
_PREDICTION_COLUMNS = (
    r"([^,]* )?(mean|median),([^,]* )?sd,([^,]* )?aleatoric_sd,([^,]* )?epistemic_sd,([^,]* )?lower,([^,]* )?upper"
)
_HEADERS = (
    r"name,mean,sd,eti_lb,eti_ub(,p_positive)?",
    r"(.*,)?mean,median,sd,lower,upper(,p_positive)?",
    rf"[^,]*,({_PREDICTION_COLUMNS},)+outside",
    r"(line|row),log_density",
    r"[^,]*,log_density(,component(,component \d+)+|(,score(_sd)? \d+)+)",
    r"model,elpd_loo,elpd_loo_se,.*,aic,bic",
    r"term,log_bayes_factor,log_bayes_factor_se,elpd_diff,elpd_diff_se,strength",
    r"terms,n_terms,log_bayes_factor,log_bayes_factor_null,probability",
    r"factor,log_bayes_factor,se(,log_bayes_factor_extra_terms)?",
    r"name,n_parameters,log_fit,log_occam_factor,log_evidence,log_evidence_laplace,log_evidence_bic",
    r"name,(\w+,\w+_se,)+diff,diff_se",
    r"fold,chosen,inner,outer",
    r"check,about,size,measured_as,p_value,found",
    r"quantity,statistic,exact,estimate,mcse,z,ess",
    r"quantity,mean_rank,sd_rank,p_value",
    r"penalty,bias_squared,variance,noise,expected_loss",
    r"name,mean,sd,loo",
    r"hypothesis,probability,probability_se,log_bayes_factor,log_bayes_factor_se",
    r".*,probability_best,probability_best_se,expected_loss,expected_loss_se",
    r"Quantity,.+",
)
_SHORT_HEADERS = {
    "name,estimate": r"(coef|weights|means?|loadings)\[.*|p|noise_sd",
    "name,value": "noise_sd",
    "name,coef": "Intercept",
}
"""Headers that a data file could also have, mapped to a pattern that the first cell must match."""


def is_export(path: Path, replacement: str | None = None) -> bool:
    """Whether ``path`` has the header of an export and, if the new text ``replacement`` is known, the same header."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_PREFIX_SIZE)
    try:
        header, first_row = _parse_header(text)
        if replacement is not None and header != _parse_header(replacement)[0]:
            return False
    except ValueError, csv.Error, AttributeError, RecursionError:
        return False
    if header in _SHORT_HEADERS:
        return bool(first_row and re.fullmatch(_SHORT_HEADERS[header], str(first_row[0])))
    return any(re.fullmatch(pattern, header) for pattern in _HEADERS)


def _parse_header(text: str) -> tuple[str, list[object]]:
    """Return the header, without a summary's interval probability and sampling diagnostics, and the first row."""
    names, first_row = _parse_first_rows(text)
    header = re.sub(r"\beti[\d.]+_", "eti_", ",".join(name.replace(",", " ") for name in names))
    return header.replace("eti_ub,ess_bulk,ess_tail,r_hat,mcse_mean,mcse_sd", "eti_ub"), first_row


def _parse_first_rows(text: str) -> tuple[list[str], list[object]]:
    if text.startswith("[\n "):
        record, _ = json.JSONDecoder().raw_decode(text, len("[\n "))
        return list(record.keys()), list(record.values())
    lines = [*text.splitlines()[:3], "", ""]
    if text.startswith("| "):
        names, first_row = (line.replace("\\", "")[2:-2].split(" | ") for line in (lines[0], lines[2]))
    else:
        names, first_row = csv.reader(lines[:2])
    return names, list(first_row)
