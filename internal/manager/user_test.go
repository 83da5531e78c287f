package manager

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/internal/util/beneath"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRoot(t *testing.T, files map[string]string) (string, beneath.Dir) {
	dir := t.TempDir()
	for name, content := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o640))
	}
	root, err := beneath.OpenDir(dir)
	check(t, err)
	t.Cleanup(func() { root.Close() })
	return dir, root
}

func TestEveryOwnerGetsAnAccountAndAHome(t *testing.T) {
	image := map[string]string{
		passwdFile: "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\nagent:x:1001:1001::/home/agent:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false",
		groupFile:  "root:x:0:\ndocker:x:999:node\n", shadowFile: "root:*:::::::\n",
	}
	for _, c := range []struct {
		files map[string]string
		ids   string
		want  User
	}{
		{image, "0:0", User{0, 0, []uint32{0}, "root", "/root"}},
		{image, "1000:20", User{1000, 20, []uint32{20, 999}, "node", "/home/node"}},
		{image, "501:20", User{501, 20, []uint32{20}, "agent501", "/home/agent501"}},
		{image, "65534:65534", User{65534, 65534, []uint32{65534}, "nobody", "/home/agent"}},
		{nil, "501:20", User{501, 20, []uint32{20}, "agent", "/home/agent"}},
		{nil, "0:0", User{0, 0, []uint32{0}, "root", "/root"}},
	} {
		dir, root := newRoot(t, c.files)
		for range 2 {
			if got, err := ensureAccount(root, c.ids, "agent"); err != nil || !reflect.DeepEqual(got, c.want) {
				t.Errorf("%s: got %+v, %v; want %+v", c.ids, got, err, c.want)
			}
		}
		if info, err := os.Stat(dir + c.want.Home); err != nil || !info.IsDir() {
			t.Errorf("%s has no home: %v", c.ids, err)
		}
		if found, err := lookupUser(root, c.want.Name); err != nil || found.UID != c.want.UID {
			t.Errorf("%s is %+v, %v", c.want.Name, found, err)
		}
	}
}

func TestAnImagesLinksLeadNowhereOnTheHost(t *testing.T) {
	for _, link := range []string{"etc", "etc/passwd", "etc/sudoers.d", "home"} {
		dir, root := newRoot(t, nil)
		outside := t.TempDir()
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, link)), 0o755))
		check(t, os.Symlink(outside, filepath.Join(dir, link)))
		if _, err := ensureAccount(root, "501:20", "agent"); err == nil || !strings.Contains(err.Error(), link) {
			t.Errorf("with a link at %s: %v", link, err)
		}
		if made, _ := os.ReadDir(outside); len(made) > 0 {
			t.Errorf("with a link at %s, the host got %v", link, made)
		}
	}
}

func TestTheWayToAMountIsOpened(t *testing.T) {
	dir, root := newRoot(t, nil)
	check(t, os.MkdirAll(dir+"/home/other", 0o700))
	check(t, openWayTo(root, "/home/other/src/app", User{UID: 54321}))
	if info, err := os.Stat(dir + "/home/other"); err != nil || info.Mode().Perm() != 0o711 {
		t.Errorf("got %v, %v", info.Mode(), err)
	}
}

func TestEnvironment(t *testing.T) {
	r := record{Image: Image{Env: []string{"PATH=/image", "HOME=/opt/app", "A=image"}}, Spec: Spec{Env: []string{"A=spec", "B=spec"}}}
	for user, want := range map[string]string{"": "/opt/app", "501:20": "/home/agent"} {
		r.Spec.User = user
		got := r.environment(User{Home: "/home/agent"}, "B=command")
		if !reflect.DeepEqual(got, []string{"PATH=/image", "HOME=" + want, "A=spec", "B=command"}) {
			t.Errorf("the user %q gets %q", user, got)
		}
	}
}
