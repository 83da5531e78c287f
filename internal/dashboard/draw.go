package dashboard

import (
	"fmt"
	"strings"

	"github.com/gdamore/tcell/v3"
	"github.com/gdamore/tcell/v3/color"

	"github.com/agentbox/agentbox/internal/util/escape"
)

const (
	minWidth, minHeight = 40, 10
	maxOwnerWidth       = 24
	cut                 = "..."
)

var (
	plain  = tcell.StyleDefault
	bold   = plain.Bold(true)
	urgent = bold.Foreground(color.Olive)
)

type line struct {
	text, note string
	style      tcell.Style
}

// canvas is the only way by which text reaches the screen.
type canvas struct {
	screen tcell.Screen
	width  int
}

// put writes as much of text as fits between the columns x and end, and returns the rest.
func (c canvas) put(x, y, end int, text string, style tcell.Style) (rest string) {
	// A character may be two columns wide.
	for rest = escape.Text(text); rest != "" && x < end-1; {
		var width int
		rest, width = c.screen.Put(x, y, rest, style)
		x += max(width, 1)
	}
	return rest
}

func (c canvas) line(y int, l line) {
	c.screen.FillArea(0, y, c.width, 1, ' ', l.style)
	end := c.width - min(len(l.note), c.width/3) - 1
	if c.put(0, y, end, l.text, l.style) != "" {
		c.put(end-len(cut)-1, y, end, cut, l.style)
	}
	c.put(end, y, c.width, l.note, l.style)
}

// wrap writes paragraphs in the rows from y up to end.
func (c canvas) wrap(y, end int, paragraphs []string) {
	for _, rest := range paragraphs {
		for ; rest != ""; y++ {
			if y == end {
				c.put(c.width-len(cut)-1, y-1, c.width, cut, plain)
				return
			}
			rest = c.put(0, y, c.width, rest, plain)
		}
	}
}

func draw(screen tcell.Screen, m *model) {
	defer screen.Show()
	screen.Clear()
	width, height := screen.Size()
	c := canvas{screen, width}
	if width < minWidth || height < minHeight {
		c.wrap(0, height, []string{"The window is too small; q quits."})
		return
	}
	item, _ := m.selected()
	detailRows := 0
	for _, paragraph := range item.Detail {
		detailRows += len(escape.Text(paragraph))/(width-1) + 1
	}
	// The list has what is left between the title and the rule above the detail, the message and the keys.
	rule := height - 3 - min(max(detailRows, 2), height-7)
	lines, cursor := listLines(m)
	first := max(0, min(cursor-(rule-1)/2, len(lines)-(rule-1)))
	c.line(0, line{text: m.view.Title, style: bold})
	for i, l := range lines[first:min(len(lines), first+rule-1)] {
		c.line(1+i, l)
	}
	screen.FillArea(0, rule, width, 1, tcell.RuneHLine, plain)
	c.wrap(rule+1, height-2, item.Detail)
	if m.message != "" || m.view.Problem == "" {
		c.line(height-2, line{text: m.message, style: bold})
	} else {
		c.line(height-2, line{text: m.view.Problem, style: urgent})
	}
	var keys strings.Builder
	for _, a := range item.Actions {
		fmt.Fprintf(&keys, "[%s]%s  ", a.Label[:1], a.Label[1:])
	}
	c.line(height-1, line{text: keys.String() + "[j/k] select  [q]uit", style: plain.Reverse(true)})
}

// listLines returns the sections as lines, and the index of the selected one.
func listLines(m *model) (lines []line, cursor int) {
	ownerWidth, n := 0, 0
	for _, item := range m.items {
		ownerWidth = min(max(ownerWidth, len(item.Owner)), maxOwnerWidth)
	}
	for _, s := range m.view.Sections {
		lines = append(lines, line{}, line{text: fmt.Sprintf("%s (%d)", s.Title, len(s.Items)), style: bold})
		for _, item := range s.Items {
			mark, style := ' ', plain
			if s.Urgent {
				style = urgent
			}
			if n++; n-1 == m.cursor {
				mark, style, cursor = '>', style.Reverse(true), len(lines)
			}
			lines = append(lines, line{fmt.Sprintf("%c %-*.*s  %s", mark, ownerWidth, ownerWidth, item.Owner, item.Text), item.Note, style})
		}
	}
	return lines, cursor
}
