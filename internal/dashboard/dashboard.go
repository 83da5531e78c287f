// Package dashboard shows lists on a full screen, and runs an action on the selected item when its key is
// pressed. It knows nothing of sandboxes, and takes all text to be hostile.
package dashboard

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/gdamore/tcell/v3"
)

const refreshInterval = 300 * time.Millisecond

// View is all that is shown.
type View struct {
	Title    string
	Sections []Section
	// Problem says what could not be read.
	Problem string
}

// Section is a list with a heading.
type Section struct {
	Title string
	Items []Item
	// Urgent items stand out.
	Urgent bool
}

// Item is a row.
type Item struct {
	// ID is the same for the same item in each view.
	ID                string
	Owner, Text, Note string
	// Detail is shown in full while the item is selected.
	Detail  []string
	Actions []Action
}

// Action is what a key does to an item.
type Action struct {
	// Label starts with the key.
	Label string
	// Do returns what to tell the user.
	Do func() (string, error)
	// UsesTerminal has Do run with the ordinary screen, perhaps at the same time as a refresh.
	UsesTerminal bool
}

// update is a new view, and the outcome of the action that it follows, if any.
type update struct {
	view    View
	outcome *string
}

// Run shows what refresh returns on the terminal that is standard input, until the user quits.
// Refreshes and actions run one at a time, and the screen does not wait for them. The last of them is
// followed by done, which Run does not wait for either, since it may be stuck.
func Run(ctx context.Context, refresh func(afterAction bool) View, done func()) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	screen, err := openScreen()
	if err != nil {
		done()
		return err
	}
	defer screen.Fini()
	d := &dashboard{screen: screen, signals: make(chan os.Signal, 1), actions: make(chan Action, 1)}
	d.catchSignals()
	defer signal.Stop(d.signals)
	updates := make(chan update)
	go func() {
		defer done()
		work(ctx, refresh, d.actions, updates)
	}()
	for {
		draw(screen, &d.model)
		select {
		case <-ctx.Done():
			return nil
		case <-d.signals:
			return nil
		case u := <-updates:
			d.model.show(u, time.Now())
		case event := <-screen.EventQ():
			if quit, err := d.handle(event); quit || err != nil {
				return err
			}
		}
	}
}

// openScreen opens the terminal anew, since tcell leaves its descriptor in non-blocking mode, which would break the next
// reader of standard input. A command that the service runs has no /dev/tty.
func openScreen() (tcell.Screen, error) {
	terminal, err := tcell.NewDevTtyFromDev("/proc/self/fd/0")
	if err != nil {
		return nil, fmt.Errorf("open the terminal: %w", err)
	}
	screen, err := tcell.NewTerminfoScreenFromTty(terminal, tcell.OptNegotiation(false), tcell.OptSanitizeContent(true))
	if err == nil {
		err = screen.Init()
	}
	if err != nil {
		return nil, fmt.Errorf("set up the terminal: %w", err)
	}
	screen.EnablePaste()
	return screen, nil
}

func work(ctx context.Context, refresh func(bool) View, actions <-chan Action, updates chan<- update) {
	var outcome *string
	for {
		select {
		case updates <- update{refresh(outcome != nil), outcome}:
		case <-ctx.Done():
			return
		}
		outcome = nil
		select {
		case <-time.After(refreshInterval):
		case a := <-actions:
			text, err := a.Do()
			if err != nil {
				text = "Failed: " + err.Error()
			}
			outcome = &text
		case <-ctx.Done():
			return
		}
	}
}

type dashboard struct {
	screen  tcell.Screen
	model   model
	signals chan os.Signal
	actions chan Action
	pasting bool
}

func (d *dashboard) catchSignals() {
	signal.Notify(d.signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
}

func (d *dashboard) handle(event tcell.Event) (quit bool, err error) {
	switch event := event.(type) {
	case nil:
		return true, nil
	case *tcell.EventError:
		return true, errors.New("the terminal has gone: " + event.Error())
	case *tcell.EventResize:
		d.screen.Sync()
	case *tcell.EventPaste:
		d.pasting = event.Start()
	case *tcell.EventKey:
		if !d.pasting {
			return d.press(event)
		}
	}
	return false, nil
}

func (d *dashboard) press(key *tcell.EventKey) (quit bool, err error) {
	const page = 10
	switch code, text := key.Key(), key.Str(); {
	case code == tcell.KeyCtrlC || text == "q":
		return true, nil
	case code == tcell.KeyCtrlL:
		d.screen.Sync()
	case code == tcell.KeyUp || text == "k":
		d.model.move(-1)
	case code == tcell.KeyDown || text == "j":
		d.model.move(1)
	case code == tcell.KeyPgUp:
		d.model.move(-page)
	case code == tcell.KeyPgDn:
		d.model.move(page)
	case code == tcell.KeyRune && key.Modifiers()&^tcell.ModShift == 0:
		if a, ok := d.model.choose(text, key.When()); ok {
			return false, d.perform(a)
		}
	}
	return false, nil
}

func (d *dashboard) perform(a Action) error {
	if a.UsesTerminal {
		if err := d.screen.Suspend(); err != nil {
			return err
		}
		signal.Stop(d.signals) // Ctrl-C ends it as it does any command.
		text, failure := a.Do()
		d.catchSignals()
		if err := d.screen.Resume(); err != nil {
			return err
		}
		a.Do = func() (string, error) { return text, failure }
	}
	d.actions <- a // The model allows one at a time, so there is room.
	return nil
}
