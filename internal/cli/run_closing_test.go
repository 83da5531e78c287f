package cli

import (
	"flag"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"

	"github.com/agentbox/agentbox/internal/audit"
	"github.com/agentbox/agentbox/internal/workspace/review"
)

func TestTheClosingScreenIsShortAndItsCommandsAreSafeToPaste(t *testing.T) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.String("config", os.DevNull, "")
	c := cli.NewContext(&cli.App{ErrWriter: io.Discard}, flags, nil)
	deny := func(host, rule, fix string) audit.Record {
		return audit.Record{Kind: audit.KindDNS, Verdict: audit.Deny, Host: host, Rule: rule, Fix: fix}
	}
	records := []audit.Record{
		deny("telemetry.test", "telemetry.test", ""),
		deny("a.test", "", "io.agentbox.egress.allow=GET a.test/$(id)"),
		deny("db", "", "io.agentbox.egress.allow-private=db:5432"),
	}
	var summary review.Summary
	for i := range 1000 {
		records = append(records, deny(fmt.Sprint(i, ".test"), "", fmt.Sprint("io.agentbox.egress.allow=", i, ".test")))
		summary.Files = append(summary.Files, review.File{Path: strings.Repeat("x", i), Action: "add", Group: review.Ordinary, Waiting: i%2 == 0})
	}
	summary.Files = append(summary.Files, review.File{Path: ".envrc", Action: "add", Group: review.Held, Waiting: true},
		review.File{Path: "Makefile", Action: "modify", Group: review.Flagged})

	var screen strings.Builder
	changeSection("app", []review.Summary{summary}).writeTo(&screen)
	heldSection("app", []review.Summary{summary}).writeTo(&screen)
	denialSection(c, "app", records, []string{"telemetry.test"}, false).writeTo(&screen)
	text := screen.String()
	for _, want := range []string{
		"501 files changed", "Makefile  (flagged)", "501 writes held", ".envrc", "1002 denials", "--allow 'GET a.test/$(id)'", "-a 'egress.allow-private=db:5432'", "and 999 more",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("the screen lacks %q:\n%s", want, text)
		}
	}
	if strings.Contains(text, "telemetry") || strings.Count(text, "\n") > 15 {
		t.Errorf("the screen has too much:\n%s", text)
	}
}
