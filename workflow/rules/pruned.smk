rule design_pruned:
    """Plan the pruned model. The manifest waits for it, so a refusal precedes every download."""
    input:
        ancient(SESSION.get_inputs("design_pruned")),
    output:
        SESSION.get_record("design_pruned"),
    log:
        SESSION.get_log("design_pruned"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("design_pruned"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule fetch_trunk:
    """Fetch all of the model but its routed experts, and cut the routers."""
    input:
        ancient(SESSION.get_inputs("fetch_trunk")),
    output:
        SESSION.get_record("fetch_trunk"),
    log:
        SESSION.get_log("fetch_trunk"),
    conda:
        ENVIRONMENT
    threads: 0
    resources:
        fetchers=1,
        connections=SESSION.get_job_connections,
        cpus_per_task=2,
        mem_mb=1000,
        runtime=480,
    params:
        command=SESSION.get_command("fetch_trunk"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections} --threads 1"


rule export_part:
    """Write one part's experts as shards, and release them if they are not to be kept."""
    input:
        ancient(SESSION.get_inputs("export_part")),
    output:
        SESSION.get_record("export_part", "{part}"),
    log:
        SESSION.get_log("export_part", "{part}"),
    priority: 3
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(4)
    resources:
        workers=SESSION.get_workers(4),
        writers=int(not CONFIG.pruned.keep_experts),
        mem_mb=1000,
        runtime=60,
    params:
        command=SESSION.get_command("export_part"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --threads {resources.workers}"


rule finish_pruned:
    """Add the index, configs, model card and checksums, once the verdict allows it."""
    input:
        ancient(SESSION.get_inputs("finish_pruned")),
    output:
        SESSION.get_record("finish_pruned"),
    log:
        SESSION.get_log("finish_pruned"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("finish_pruned"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
