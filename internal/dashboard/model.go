package dashboard

import (
	"slices"
	"strings"
	"time"
)

// After the selection has passed to another item by itself, keys are refused for a moment: they were meant for
// the item before. A guest can bring that about, and time it.
const (
	settleTime = time.Second
	// settleAfterAction need only catch a key that bounces.
	settleAfterAction = 250 * time.Millisecond
)

// model is the view and the selection. It reads no clock.
type model struct {
	view  View
	items []Item // of all sections
	// cursor is the selected item's index, if there are any. It stays on the first until it is moved.
	cursor int
	moved  bool
	// Keys count from settled on, and not while an action is under way.
	settled time.Time
	busy    bool
	message string
}

func (m *model) selected() (Item, bool) {
	if m.cursor >= len(m.items) {
		return Item{}, false
	}
	return m.items[m.cursor], true
}

func (m *model) show(u update, now time.Time) {
	before, hadOne := m.selected()
	m.view, m.items = u.view, nil
	for _, s := range u.view.Sections {
		m.items = append(m.items, s.Items...)
	}
	i := slices.IndexFunc(m.items, func(item Item) bool { return item.ID == before.ID })
	switch {
	case m.moved && i >= 0:
		m.cursor = i
	case m.moved && m.busy:
		m.cursor = max(0, min(m.cursor, len(m.items)-1))
	default:
		m.cursor, m.moved = 0, false
	}
	if after, _ := m.selected(); hadOne && after.ID != before.ID {
		m.settled = now.Add(settleTime)
		if m.busy {
			m.settled = now.Add(settleAfterAction)
		}
	}
	if u.outcome != nil {
		m.busy, m.message = false, *u.outcome
	}
}

func (m *model) move(by int) {
	m.cursor = max(0, min(m.cursor+by, len(m.items)-1))
	m.moved, m.settled, m.message = len(m.items) > 0, time.Time{}, ""
}

// choose returns the action for a key that was pressed at the given time. Its outcome must come in an update.
func (m *model) choose(key string, at time.Time) (Action, bool) {
	item, _ := m.selected()
	i := slices.IndexFunc(item.Actions, func(a Action) bool { return a.Label[:1] == strings.ToLower(key) })
	switch {
	case i < 0 || m.busy:
		return Action{}, false
	case at.Before(m.settled):
		m.message = "The selection had just changed, so that key was ignored."
		return Action{}, false
	}
	m.busy, m.message = true, "Working..."
	return item.Actions[i], true
}
