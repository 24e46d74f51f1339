rule index_export_sources:
    """Pin the checkpoints of `export.replace`, and read their headers."""
    input:
        ancient(SESSION.get_inputs("index_export_sources")),
    output:
        SESSION.get_record("index_export_sources"),
    log:
        SESSION.get_log("index_export_sources"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("index_export_sources"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule estimate_export:
    """Describe the model that the `export` settings give, and whether it fits."""
    input:
        ancient(SESSION.get_inputs("estimate_export")),
    output:
        SESSION.get_record("estimate_export"),
    log:
        SESSION.get_log("estimate_export"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("estimate_export"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


checkpoint design_export:
    """Plan the exported model, so that a refusal precedes every download."""
    input:
        ancient(SESSION.get_inputs("design_export")),
    output:
        SESSION.get_record("design_export"),
    log:
        SESSION.get_log("design_export"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("design_export"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule write_exported:
    """Fetch one part, write it as shards, and release what was fetched."""
    input:
        ancient(SESSION.get_inputs("write_exported")),
    output:
        SESSION.get_record("write_exported", "{part}"),
    log:
        SESSION.get_log("write_exported", "{part}"),
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(4)
    resources:
        writers=1,
        connections=SESSION.policy.get_job_connections(part_count=2),
        workers=SESSION.get_workers(4),
        mem_mb=1000,
        runtime=480,
    params:
        command=SESSION.get_command("write_exported"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections} --threads {resources.workers}"


rule audit_exported:
    """Audit every weight of the exported model, before it is published."""
    input:
        ancient(SESSION.get_inputs("audit_exported")),
    output:
        SESSION.get_record("audit_exported"),
    log:
        SESSION.get_log("audit_exported"),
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
        command=SESSION.get_command("audit_exported"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections} --threads {resources.workers}"


rule finish_exported:
    """Add the index, configs, model card and checksums, once the audit allows it."""
    input:
        ancient(SESSION.get_inputs("finish_exported")),
    output:
        SESSION.get_record("finish_exported"),
    log:
        SESSION.get_log("finish_exported"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("finish_exported"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule export:
    """Write a dequantized, truncated or combined model."""
    input:
        ancient(SESSION.get_target_inputs("export")),
