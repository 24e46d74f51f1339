rule report:
    """Gather the parts' results into the table, the checksums and the report."""
    input:
        ancient(SESSION.get_inputs("report")),
    output:
        SESSION.get_record("report"),
        report(
            SESSION.get_record("report").replace(".json", ".report.html"),
            category="Verification",
            labels={"page": "hotslice report"},
        ),
    log:
        SESSION.get_log("report"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("report"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule verdict:
    """Fail if a projection failed. It is apart from `report`, whose record must stay."""
    input:
        ancient(SESSION.get_inputs("verdict")),
    output:
        SESSION.get_record("verdict"),
    log:
        SESSION.get_log("verdict"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("verdict"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
