// Package test holds only the test of check-config.sh.
package test

import (
	"os"
	"os/exec"
	"testing"
)

func TestTheBuildFailsIfAnOptionDidNotTake(t *testing.T) {
	const wanted = "# A comment.\nCONFIG_A=y\nCONFIG_N=64\n# CONFIG_OFF is not set\n"
	for result, complaint := range map[string]string{
		"CONFIG_A=y\nCONFIG_AB=y\nCONFIG_N=64\n":            "",
		"# CONFIG_A is not set\nCONFIG_AB=y\nCONFIG_N=64\n": "asked for CONFIG_A=y, got nothing\n",
		"CONFIG_A=y\nCONFIG_N=8\n":                          "asked for CONFIG_N=64, got CONFIG_N=8\n",
		"CONFIG_A=y\nCONFIG_N=64\nCONFIG_OFF=y\n":           "asked for no CONFIG_OFF, got CONFIG_OFF=y\n",
	} {
		dir := t.TempDir()
		for name, content := range map[string]string{"/wanted": wanted, "/result": result} {
			if err := os.WriteFile(dir+name, []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		out, err := exec.Command("../check-config.sh", dir+"/wanted", dir+"/result").CombinedOutput()
		if string(out) != complaint || (err == nil) != (complaint == "") {
			t.Errorf("for %q: got %q, %v; want %q", result, out, err, complaint)
		}
	}
}
