package report

import (
	"cmp"
	_ "embed"
	"html/template"
	"io"
	"slices"
	"time"

	"github.com/agentbox/agentbox/internal/audit"
)

// These keep the page small enough for a browser, whatever the guest did.
const (
	maxPageLines    = 500
	maxLaneEvents   = 500
	maxOriginEvents = 100
	laneSlots       = 120
)

//go:embed page.html
var pageSource string

// lane is a row of the timeline.
type lane struct {
	Name, Class string
	Total       int64
	Slots       [laneSlots]int64
	has         func(audit.Record) bool
}

// event is a line below the timeline.
type event struct {
	audit.Record
	Class string
}

func newLanes() []*lane {
	is := func(kinds ...audit.Kind) func(audit.Record) bool {
		return func(r audit.Record) bool { return slices.Contains(kinds, r.Kind) }
	}
	// A record goes to the first that has it.
	return []*lane{
		{Name: "Denials", Class: "denied", has: audit.Record.Denied},
		{Name: "Traffic", Class: "allowed", has: is(audit.KindDNS, audit.KindConnect, audit.KindHTTP, audit.KindPush, audit.KindGraphQL, audit.KindMCP)},
		{Name: "Secrets", Class: "secret", has: is(audit.KindSecret)},
		{Name: "Files", Class: "file", has: is(audit.KindFile, audit.KindMount)},
		{Name: "Policy", Class: "policy", has: is(audit.KindPolicy, audit.KindAsk)},
		{Name: "Commands", Class: "command", has: is(audit.KindStart, audit.KindExec, audit.KindExit)},
		{Name: "Guest", Class: "guest", has: func(audit.Record) bool { return true }},
	}
}

// timeline sorts the records into lanes, and lists the first ones of each.
func (rep *Report) timeline() (lanes []*lane, events []event, omitted int) {
	lanes = newLanes()
	listed, byOrigin := map[*lane]int{}, map[[2]string]int{}
	span := float64(rep.Ended.Sub(rep.Began) + 1)
	for _, r := range rep.records {
		l := lanes[slices.IndexFunc(lanes, func(l *lane) bool { return l.has(r) })]
		l.Total += r.Events()
		l.Slots[min(int(float64(r.Time.Sub(rep.Began))/span*laneSlots), laneSlots-1)] += r.Events()
		origin := [2]string{l.Name, r.Origin()}
		byOrigin[origin]++
		if byOrigin[origin] > maxOriginEvents || listed[l] == maxLaneEvents {
			omitted++
		} else {
			listed[l]++
			events = append(events, event{r, l.Class})
		}
	}
	return lanes, events, omitted
}

// WriteHTML writes the report as a page that loads nothing and runs nothing. With all, its sections
// leave nothing out.
func (rep *Report) WriteHTML(w io.Writer, all bool) error {
	clock := func(t time.Time) string { return t.Local().Format(time.TimeOnly) }
	page, err := template.New("page").Funcs(template.FuncMap{"clock": clock}).Parse(pageSource)
	if err != nil {
		return err
	}
	lanes, events, omitted := rep.timeline()
	return page.Execute(w, map[string]any{
		"Title": cmp.Or(rep.Name, rep.ID), "ID": rep.ID, "Overview": rep.overview(), "Began": rep.Began, "Ended": rep.Ended,
		"Verifications": rep.latestVerifications(all), "All": all,
		"Sections": rep.sections(maxPageLines, all), "Lanes": lanes, "Events": events, "Omitted": omitted,
	})
}
