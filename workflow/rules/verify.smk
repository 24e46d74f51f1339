rule sample:
    """Fetch the reference's rows that one part will be compared with."""
    input:
        ancient(SESSION.get_inputs("sample")),
    output:
        SESSION.get_record("sample", "{part}"),
    log:
        SESSION.get_log("sample", "{part}"),
    priority: 1
    conda:
        ENVIRONMENT
    threads: 0
    resources:
        fetchers=1,
        connections=SESSION.get_job_connections,
        cpus_per_task=2,
        mem_mb=1000,
        runtime=240,
    params:
        command=SESSION.get_command("sample"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections}"


rule verify:
    """Check every projection of one part, and compare it with the reference."""
    input:
        ancient(SESSION.get_inputs("verify")),
    output:
        SESSION.get_record("verify", "{part}"),
    log:
        SESSION.get_log("verify", "{part}"),
    priority: 2
    conda:
        ENVIRONMENT
    threads: SESSION.policy.get_claimed_threads(16)
    resources:
        workers=SESSION.get_workers(16),
        gpu=1 if CONFIG.verify.device == "cuda" else None,
        mem_mb=2000 if CONFIG.verify.device == "cpu" else 8000,
        runtime=60,
    params:
        command=SESSION.get_command("verify"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --threads {resources.workers}"
