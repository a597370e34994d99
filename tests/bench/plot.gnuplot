# Draws the columns of `report series` as SVG: gnuplot -c plot.gnuplot FILE TITLE X-LABEL Y-LABEL
set terminal svg size 760,420 font "sans-serif,13" background "white" noenhanced
set datafile separator tab
set title ARG2
set xlabel ARG3
set ylabel ARG4
stats ARG1 using 1 skip 1 nooutput
set logscale x 2
set xrange [STATS_min / 1.2:STATS_max * 1.2]
if (ARG4 eq "GB/s") { set yrange [0:*] } else { set logscale y 10 }
set grid linecolor "#d0d0d0"
set border 3
set tics nomirror
set key outside right top reverse Left

tick(n) = n >= 2**20 ? sprintf("%gM", n / 2**20) : n >= 2**10 ? sprintf("%gK", n / 2**10) : sprintf("%g", n)
legend(name) = name eq "Trunkline" ? name \
  : name[1:7] eq "regions" ? "Trunkline, regions" \
  : name eq "UCX" ? "Open MPI 5, UCX" \
  : name eq "start" ? "Bare processes" : name
color(name) = name eq "Trunkline" ? 0x0072b2 \
  : name[1:7] eq "regions" ? 0x56b4e9 \
  : name eq "MPICH" ? 0x009e73 \
  : name eq "UCX" ? 0xe69f00 \
  : name eq "start" ? 0x808080 : 0xd55e00
heading(n) = system(sprintf("head -n 1 '%s' | cut -f %d", ARG1, n))

plot for [n = 2:STATS_columns] ARG1 skip 1 using 1:n:xtic(tick($1)) with linespoints \
  title legend(heading(n)) linecolor rgb color(heading(n)) linewidth 2 pointtype 2 * n + 1 pointsize 0.7
