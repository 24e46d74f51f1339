rule calibrate:
    """Score every expert on text, one layer at a time."""
    input:
        ancient(SESSION.get_inputs("calibrate")),
    output:
        SESSION.get_record("calibrate"),
    log:
        SESSION.get_log("calibrate"),
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(64)
    resources:
        workers=SESSION.get_workers(64),
        gpu=1 if CONFIG.calibration.device == "cuda" else None,
        mem_mb=16000,
        runtime=1440,
    params:
        command=SESSION.get_command("calibrate"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q} --threads {resources.workers}"


rule estimate_calibration:
    """Describe what calibration would cost."""
    input:
        ancient(SESSION.get_inputs("estimate_calibration")),
    output:
        SESSION.get_record("estimate_calibration"),
    log:
        SESSION.get_log("estimate_calibration"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("estimate_calibration"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule scores:
    """Score the experts on `calibration.text`."""
    input:
        ancient(SESSION.get_target_inputs("scores")),
