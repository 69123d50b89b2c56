use super::assert_refused;
use crate::rules::{Columns, Invalid, Kind, Table, parse_rule};

const CLEAN: &str = "name,address,rate
ann,192.0.2.1,1500kbit
ann,2001:db8::/56,1500kbit
Bo Ltd,198.51.100.0/24,20mbit
";

fn read(text: &str) -> Result<Table, Invalid> {
    Table::from_csv(text, "t.csv", Columns::default())
}

fn read_megabits(text: &str) -> Result<Table, Invalid> {
    Table::from_csv(text, "t.csv", Columns { rate: Some("Down (Mbps)"), unit: Some("mbit") })
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let clean = read(CLEAN).unwrap();
    assert_eq!(clean.subscribers.iter().map(|row| row.addresses.len()).collect::<Vec<_>>(), [2, 1]);
    for text in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', ",,\n,,,,\n\n"),
        CLEAN.replace("name,address,rate\n", ""),
        CLEAN.replace("name,address,rate", "Subscriber,IP Address,RATE"),
        CLEAN.replace("/56,1500kbit", "/56,"),
        CLEAN.replace("Bo Ltd", "# business\n\"Bo Ltd\""),
        format!("Subscribers, by name\n\n{CLEAN}"),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
        format!("{CLEAN}{CLEAN}"),
        "Rate;Note;Address;Name\n1,5 Mbit/s;\"a;\nb\";192.0.2.1, 2001:db8::/56;ann\n\
         20Mbps;;198.51.100.0/24;Bo Ltd"
            .to_owned(),
    ] {
        assert_eq!(read(&text).as_ref(), Ok(&clean), "{text}");
    }
    let plans = "name;address;Up (Mbps);Down (Mbps)\nann;192.0.2.1 2001:db8::/56;1;1,5\n\
                 Bo Ltd;198.51.100.0/24;2;2.0E+01\n";
    assert_eq!(read_megabits(plans), Ok(clean));
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, cause) in [
        ("cy,192.0.2.300,1mbit", "\"192.0.2.300\" is not an IP address"),
        ("cy,,1mbit", "\"cy\" has no address"),
        (",192.0.2.9,1mbit", "the name is empty"),
        ("\"c\ny\",192.0.2.9,1mbit", "the name \"c\\ny\" holds a control character"),
        ("cy,192.0.2.9", "\"cy\" has no rate"),
        ("cy,192.0.2.9,50", "the rate \"50\" has no unit"),
        ("cy,192.0.2.9,5pps", "the rate is in packets"),
        ("cy,192.0.2.9,1,500kbit", "the row has more cells than the header"),
        ("cy,198.51.100.7/24,1mbit", "198.51.100.0/24 belongs to another subscriber, on line 6"),
        ("BO  Ltd.,192.0.2.9,20mbit", "\"BO  Ltd.\" has another spelling on line 6"),
        ("ann,192.0.2.9,2mbit", "\"ann\" has another rate on line 4"),
    ] {
        for newline in ["\n", "\r\n"] {
            let text = format!("Title\n\n{CLEAN}\n").replace('\n', newline) + row;
            assert_refused(read(&text), &format!("t.csv, line 8: {cause}"));
        }
    }
    let many = format!("{CLEAN}{}", "cy,nowhere,1mbit\n".repeat(1000));
    assert_eq!(read(&many).unwrap_err().0.lines().count(), Invalid::MOST);
}

#[test]
fn what_could_mean_two_things_is_refused() {
    for rate in ["1,500", "1.500", "1.500 kbit"] {
        let text = format!("name;address;down mbps\nann;192.0.2.1;{rate}");
        assert_refused(read_megabits(&text), "could mark thousands or decimals");
    }
    assert_refused(read("Zo\u{eb},::1,0\nZoe\u{308},::2,0\n"), "another spelling on line 1");
    assert_refused(read("name,address,rate,Rate\n"), "two columns are headed \"rate\"");
    assert_refused(read("name,address,up,down\n"), "name the column of rates with `rate-column`");
    assert_refused(read("who,where,what\nann,192.0.2.1,1mbit\n"), "no row is a header");
    assert_refused(read("name,address,rate\n"), "has no subscribers");
}

#[test]
fn a_table_is_written_back_as_itself() {
    let text = "name,address,rate,burst\n\"a, \"\"b\"\"\",10.0.0.0/8,10GB/day,1s\n#1,::1,unlimited,\nc,::2,0,\n";
    assert_eq!(read(text).unwrap().to_csv(), text);
}

#[test]
fn a_table_and_its_rule_count_the_same_thing() {
    let rule = |rate| {
        parse_rule(&format!("per = 'dst'\nrate = '{rate}'\ntable = \"ann,192.0.2.1,5pps\\n\""))
    };
    assert_eq!(rule("unlimited").unwrap().limit.unwrap().kind(), Kind::Packets);
    assert_refused(rule("1mbit"), "`table` is in packets, but the rate is in bits");
}

#[test]
fn a_stray_quote_does_not_swallow_the_rows_below() {
    let table = |note: &str| {
        read(&format!(
            "name,address,rate,note\na,10.0.0.1,1mbit,{note}\nb,10.0.0.2,1mbit,\nc,10.0.0.3,1mbit,\"x\"\n"
        ))
    };
    assert_refused(table("\"5 inch"), "line 2: a quote opens here");
    assert_eq!(table("\"moved\nold router, 10.0.0.9, returned\"").unwrap().subscribers.len(), 3);
}
