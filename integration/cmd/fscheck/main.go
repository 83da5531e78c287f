// Command fscheck makes the system calls that no shell can, in each of the directories, and fails unless
// they behave as on a local file system. It must run as root.
//
//	fscheck clock|acl|tmpfile DIR...
//	fscheck link DIR NAME     links a file that was made with O_TMPFILE in DIR, and prints what NAME holds
//	fscheck lag DURATION DIR  sets the clock back, and then checks it
//	fscheck churn SEED STEPS DIR  changes and reads a tree at random
//	fscheck describe DIR      prints what such a tree has
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func main() {
	runtime.LockOSThread() // See as.
	log.SetFlags(log.Lshortfile)
	unix.Umask(0o022)
	switch command, args := os.Args[1], os.Args[2:]; command {
	case "link":
		f := openTmpfile(args[0], unix.O_WRONLY, 0o755)
		must(f.WriteString("before "))
		check(link(f, args[1]))
		must(f.WriteString("after"))
		check(f.Close())
		fmt.Println(read(args[1]))
	case "lag":
		check(os.Chdir(args[1]))
		checkClock()
		back := unix.NsecToTimespec(-int64(must(time.ParseDuration(args[0]))))
		must(unix.Adjtimex(&unix.Timex{Modes: unix.ADJ_SETOFFSET | unix.ADJ_NANO, Time: unix.Timeval{Sec: back.Sec, Usec: back.Nsec}}))
		checkClock()
	case "churn":
		check(os.Chdir(args[2]))
		churn(must(strconv.ParseUint(args[0], 10, 64)), must(strconv.Atoi(args[1])))
	case "describe":
		check(os.Chdir(args[0]))
		var text strings.Builder
		describe(&text, ".", unix.PathMax)
		fmt.Print(text.String())
	default:
		for _, dir := range args {
			log.SetPrefix(dir + ": ")
			check(os.MkdirAll(dir+"/"+command, 0o755))
			check(os.Chdir(dir + "/" + command))
			map[string]func(){"clock": checkClock, "acl": checkACLs, "tmpfile": checkTmpfiles}[command]()
		}
	}
}

func fail(format string, args ...any) {
	_ = log.Output(3, fmt.Sprintf(format, args...)) // The status still tells.
	os.Exit(1)
}

func check(err error) {
	if err != nil {
		fail("%v", err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		fail("%v", err)
	}
	return v
}

func equal[T comparable](what string, got, want T) {
	if got != want {
		fail("%s: got %#v, want %#v", what, got, want)
	}
}

func failsWith(what string, err error, want unix.Errno) {
	if !errors.Is(err, want) {
		fail("%s: got %v, want %v", what, err, want)
	}
}

func read(name string) string { return string(must(os.ReadFile(name))) }

func stat(name string) (st unix.Stat_t) {
	check(unix.Stat(name, &st))
	return st
}

func mode(name string) string { return fmt.Sprintf("%o", stat(name).Mode&0o7777) }

// as accesses files as an ordinary user.
func as(id int, do func() error) error {
	check(errors.Join(unix.Setfsgid(id), unix.Setfsuid(id)))
	defer func() { check(errors.Join(unix.Setfsuid(0), unix.Setfsgid(0))) }()
	return do()
}

func checkClock() {
	last := time.Now().Round(0)
	for range 30 {
		check(os.WriteFile("fresh", []byte("x"), 0o644))
		st := stat("fresh")
		now := time.Now().Round(0)
		for _, date := range []unix.Timespec{st.Mtim, st.Ctim} {
			if ahead := time.Unix(date.Unix()).Sub(now); ahead > 0 {
				fail("a fresh file is %v ahead of the clock", ahead)
			}
		}
		equal("the clock has gone back", now.Before(last), false)
		last = now
	}
	// A date that a program chose is kept, and the clock does not follow it.
	future := last.Add(time.Hour)
	check(os.Chtimes("fresh", future, future))
	equal("a chosen date", stat("fresh").Mtim.Sec, future.Unix())
	equal("the clock has followed a chosen date", time.Now().After(future), false)
}
