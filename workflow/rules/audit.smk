checkpoint audit_plan:
    """Match every weight with the reference's, and divide the audit into parts."""
    input:
        ancient(SESSION.get_inputs("audit_plan")),
    output:
        SESSION.get_record("audit_plan"),
    log:
        SESSION.get_log("audit_plan"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("audit_plan"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule audit_part:
    """Fetch the samples of one part, and check each of its weights."""
    input:
        ancient(SESSION.get_inputs("audit_part")),
    output:
        SESSION.get_record("audit_part", "{part}"),
    log:
        SESSION.get_log("audit_part", "{part}"),
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(16)
    resources:
        fetchers=1,
        connections=CONFIG.download.connections // SESSION.policy.get_resource_limits()["fetchers"]
        or 1,
        workers=SESSION.get_workers(16),
        gpu=1 if CONFIG.verify.device == "cuda" else None,
        mem_mb=2000 if CONFIG.verify.device == "cpu" else 8000,
        runtime=240,
    params:
        command=SESSION.get_command("audit_part"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections} --threads {resources.workers}"


rule audit_report:
    """Gather the parts' results in audit.tsv."""
    input:
        ancient(SESSION.get_inputs("audit_report")),
    output:
        SESSION.get_record("audit_report"),
    log:
        SESSION.get_log("audit_report"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("audit_report"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule audit_pruned:
    """Audit the pruned model's other weights, before it is published."""
    input:
        ancient(SESSION.get_inputs("audit_pruned")),
    output:
        SESSION.get_record("audit_pruned"),
    log:
        SESSION.get_log("audit_pruned"),
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(16)
    resources:
        fetchers=1,
        connections=CONFIG.download.connections,
        workers=SESSION.get_workers(16),
        gpu=1 if CONFIG.verify.device == "cuda" else None,
        mem_mb=2000 if CONFIG.verify.device == "cpu" else 8000,
        runtime=240,
    params:
        command=SESSION.get_command("audit_pruned"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections} --threads {resources.workers}"


rule audit_verdict:
    """Fail if the audit of the source, or of an output model, has found a fault."""
    input:
        ancient(SESSION.get_inputs("audit_verdict")),
    output:
        SESSION.get_record("audit_verdict", "{part}"),
    log:
        SESSION.get_log("audit_verdict", "{part}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("audit_verdict"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"


rule audit:
    """Check every weight of the source, on samples of what is remote."""
    input:
        ancient(SESSION.get_target_inputs("audit")),
