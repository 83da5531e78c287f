package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/agentbox/agentbox/client"
	"github.com/agentbox/agentbox/internal/manager"
)

// BenchmarkAPIStartFromThePool times a create and a first command, and gives the pool time to fill before each.
func BenchmarkAPIStartFromThePool(b *testing.B) {
	a, s := newAPI(b), samples{}
	a.configure("pool = 1")
	a.start()
	for b.Loop() {
		a.awaitPool()
		s.time("runc-s", func() { runTrue("--runtime=io.containerd.runc.v2").ok(b) })
		var box *client.Sandbox
		s.time("api-s", func() {
			s.time("create-s", func() { box = a.create(client.Options{}) })
			inSandbox(b, box, "true").ok(b)
		})
		check(b, box.Close())
	}
	s.report(b, "x-runc = api-s / runc-s")
}

// BenchmarkAPICommand runs the same shell in the same sandbox through the API, and through containerd's task API. Both
// clients are connected already.
func BenchmarkAPICommand(b *testing.B) {
	a, s := newAPI(b).start(), samples{}
	box := a.create(client.Options{})
	m, err := manager.Connect(manager.Options{Namespace: a.namespace})
	check(b, err)
	defer m.Close()
	task, err := m.Find(b.Context(), box.ID())
	check(b, err)
	for b.Loop() {
		for range 10 {
			s.time("api-s", func() { inSandbox(b, box, "true").ok(b) })
			s.time("exec-s", func() {
				if status, err := task.Run(b.Context(), manager.Command{Args: []string{"/bin/sh", "-c", "true"}, Stdout: io.Discard, Stderr: io.Discard}); status != 0 || err != nil {
					b.Fatal(status, err)
				}
			})
		}
	}
	s.report(b, "x-exec = api-s / exec-s")
}

// BenchmarkAPIUpload has what an upload of 1 GiB adds to the most memory that the service has had.
func BenchmarkAPIUpload(b *testing.B) {
	a, s := newAPI(b).start(), samples{}
	box, pid := a.create(client.Options{}), a.process.Process.Pid
	zeros, err := os.Open("/dev/zero")
	check(b, err)
	defer zeros.Close()
	before := number(b, procStatus(pid, "VmRSS"))
	for b.Loop() {
		began := time.Now()
		check(b, box.WriteFile(b.Context(), "/big", io.LimitReader(zeros, 1<<30)))
		s.add("MiB/s", 1024/time.Since(began).Seconds())
		s.add("added-MiB", (number(b, procStatus(pid, "VmHWM"))-before)/1024)
		inSandbox(b, box, "stat -c %s /big").prints(b, fmt.Sprint(1<<30))
	}
	s.report(b)
}

// TestSoakOfTheAPI uses sandboxes eight at a time, while the service is killed again and again.
func TestSoakOfTheAPI(t *testing.T) {
	slow(t)
	a := newAPI(t)
	a.configure("[api]\nmax_sandboxes = 100")
	// So that the directories which stay are there.
	first := a.start().create(client.Options{})
	a.must("POST", "/sandboxes/"+first.ID()+"/snapshots", `{"name": "first"}`)
	a.must("DELETE", "/templates/first", "")
	check(t, first.Close())
	a.stop(syscall.SIGTERM)
	within(t, patience, func() error {
		if r := run("pgrep", "-f", first.ID()); r.status == 0 {
			return fmt.Errorf("%v", r)
		}
		return nil
	})
	clean := leavesNothing(t)
	a.configure("pool = 1\n[api]\nmax_sandboxes = 100")
	a.start()

	s := &apiSoak{apiService: a}
	random := rand.New(rand.NewPCG(*soakSeed, 0))
	jobs := make(chan int, *soakSize)
	for range *soakSize {
		jobs <- random.IntN(6)
	}
	close(jobs)
	var workers sync.WaitGroup
	for range 8 {
		workers.Go(func() {
			for kind := range jobs {
				if err := s.useOne(kind); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	done := make(chan struct{})
	go func() { workers.Wait(); close(done) }()
	// Kills go by progress, so that a slow machine gets some work done between them.
	for next, running := int64(3), true; running; {
		select {
		case <-done:
			running = false
		case <-time.After(time.Duration(random.IntN(500)) * time.Millisecond):
			if s.calls.Load() >= next {
				s.restart()
				next = s.calls.Load() + 4 + random.Int64N(16)
			}
		}
	}

	// These were made for callers that never got the answer.
	orphans := a.states()
	t.Logf("%d sandboxes, %d kills of the service, %d sandboxes whose id was lost", *soakSize, s.epoch.Load()/2, len(orphans))
	for id := range orphans {
		box, err := a.Connect(t.Context(), id)
		check(t, err)
		inSandbox(t, box, "echo usable").prints(t, "usable")
		a.must("POST", "/sandboxes/"+id+"/timeout", `{"timeout": 2}`)
	}
	a.configure("")
	s.restart()
	within(t, patience, a.isEmpty)
	a.stop(syscall.SIGTERM)
	clean()
}

type apiSoak struct {
	*apiService
	// epoch is odd while the service is down. calls counts those that have succeeded.
	epoch, calls atomic.Int64
}

func (s *apiSoak) restart() {
	s.epoch.Add(1)
	s.stop(syscall.SIGKILL)
	s.start()
	http.DefaultClient.CloseIdleConnections()
	s.epoch.Add(1)
}

// persist repeats a call that a kill may have cut short. Any other failure counts.
func (s *apiSoak) persist(call func() error) error {
	for {
		epoch := s.epoch.Load()
		if epoch%2 == 1 {
			time.Sleep(20 * time.Millisecond)
		} else if err := call(); err == nil || s.epoch.Load() == epoch {
			s.calls.Add(1)
			return err
		}
	}
}

// rest persists with a call. again is the status of one that had been done before it was cut short.
func (s *apiSoak) rest(method, path, body string, again int) (answer string, err error) {
	tries := 0
	err = s.persist(func() (err error) {
		var status int
		tries++
		if status, answer, err = s.call(method, path, body); err == nil && status/100 != 2 && (status != again || tries == 1) {
			err = fmt.Errorf("%s %s: %d %s", method, path, status, answer)
		}
		return err
	})
	return answer, err
}

// useOne leaves a note in a sandbox's memory, and finds it again after a pause, in a fork, or in a snapshot.
func (s *apiSoak) useOne(kind int) error {
	ctx := s.t.Context()
	var box *client.Sandbox
	note := func(box *client.Sandbox, script string) error {
		return s.persist(func() error {
			r, err := box.Run(ctx, script+"cat /dev/shm/note")
			if err == nil && string(r.Stdout) != "kept\n" {
				err = fmt.Errorf("%s has lost its note: %s%s", box.ID(), r.Stdout, r.Stderr)
			}
			return err
		})
	}
	find := func(id string) (found *client.Sandbox, err error) {
		err = s.persist(func() (err error) { found, err = s.Connect(ctx, id); return err })
		return found, err
	}
	err := s.persist(func() (err error) { box, err = s.Create(ctx, client.Options{Timeout: 4 * time.Hour}); return err })
	if err == nil {
		err = note(box, "echo kept > /dev/shm/note; ")
	}
	if err != nil {
		return err
	}
	path, other := "/sandboxes/"+box.ID(), box
	switch kind {
	case 0, 1:
		if _, err = s.rest("POST", path+"/pause", "", http.StatusConflict); err == nil {
			_, err = s.rest("POST", "/v2"+path+"/connect", `{"timeout": 14400}`, 0)
		}
	case 2:
		var answer string
		var forks []struct{ Sandbox struct{ SandboxID string } }
		if answer, err = s.rest("POST", path+"/fork", `{"timeout": 14400}`, 0); err == nil {
			if json.Unmarshal([]byte(answer), &forks) != nil || len(forks) != 1 || strings.Contains(answer, `"error"`) {
				return fmt.Errorf("a fork gave %s", answer)
			}
			other, err = find(forks[0].Sandbox.SandboxID)
		}
	case 3:
		if err = s.persist(func() error { return box.Snapshot(ctx, box.ID()) }); err == nil {
			err = s.persist(func() (err error) {
				other, err = s.Create(ctx, client.Options{Template: box.ID(), Timeout: 4 * time.Hour})
				return err
			})
		}
		if err == nil {
			_, err = s.rest("DELETE", "/templates/"+box.ID(), "", http.StatusNotFound)
		}
	}
	if err == nil {
		err = note(other, "")
	}
	if err == nil {
		err = s.persist(other.Close)
	}
	if err == nil {
		err = s.persist(box.Close)
	}
	return err
}
